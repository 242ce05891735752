"""Turns logged operations into tasks: which bytes each reads and writes, or why that cannot be known."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from graphsafe.runtime import private
from graphsafe.runtime.declarations import early_reads_of
from graphsafe.runtime.operators import Routine, changes_only_layout, draws
from graphsafe.runtime.parallel.plan import Access, Task
from graphsafe.runtime.tape import FROM_DATA, Operation, Place, places_in

# State that lies in no tensor gets an address at which no tensor lies.
_GENERATORS, _LIBRARY_HANDLES = Access.of_block(1, 1), Access.of_block(2, 1)
_BUFFER_SPACING = 1 << 64
# cuSOLVER, MAGMA, cuFFT and cuSPARSE may keep scratch memory in their handles, which torch never sees.
_USES_A_HANDLE = re.compile(
    r"aten::_?(linalg_(?!vector_norm)|fft|cholesky|lu_|triangular_solve|geqrf|ormqr|cslt|sparse|cudnn_rnn)"
)
_ADDRESSES_A_STORAGE = re.compile(
    r"aten::(as_strided|_reshape_alias_copy|set_$|(slice|select|diagonal)_scatter)"
)
_ONLY_ALLOCATES = re.compile(r"aten::(new_)?empty(_like|_strided|_permuted)?$")


def only_allocates(operation: Operation) -> bool:
    return bool(operation.made and _ONLY_ALLOCATES.match(_name(operation.operator)))


def does_work(operation: Operation) -> bool:
    layout_only = changes_only_layout(operation.operator, made_any=bool(operation.made))
    return not (layout_only or only_allocates(operation))


def is_foreign(operator: Any) -> bool:
    """True for an operator whose schema may not tell all that it touches."""
    known = operator.namespace == "aten" or early_reads_of(operator) is not None
    return not (known or barrier_of(operator) or isinstance(operator, Routine))


def barrier_of(operator: Any) -> str:
    if isinstance(operator, Routine):
        return "" if operator is FROM_DATA else "its code is not observed"
    if "c10d" in operator.namespace:
        return "a collective"
    return "it addresses a whole storage" if _ADDRESSES_A_STORAGE.match(_name(operator)) else ""


def uses_shared_state(operator: Any) -> bool:
    return draws(operator) or bool(_USES_A_HANDLE.match(_name(operator)))


def task_of(operation: Operation, address_of: Callable[[int], int], more: Iterable[Access] = ()) -> Task:
    """`address_of` says where a buffer begins. `more` is what it touches other than its arguments."""
    operator = operation.operator
    if barrier := barrier_of(operator):
        return Task(barrier=barrier)
    accesses = [*_accesses(operation.places(), address_of), *more]
    if draws(operator) and _argument(operation, "dropout_p") != 0:
        accesses.append(_GENERATORS)
    if _USES_A_HANDLE.match(_name(operator)):
        accesses.append(_LIBRARY_HANDLES)
    names = early_reads_of(operator)
    early = _accesses(places_in([_argument(operation, name) for name in names or ()]), address_of)
    return Task(
        tuple(accesses),
        may_be_dependent=names is not None or operator.namespace == "aten",
        early_reads=tuple(access._replace(writes=False) for access in early),
    )


def logical_tasks(
    operations: Sequence[Operation],
    indices: Iterable[int],
    externals: Mapping[int, int],
    barriers: Container[int] = (),
) -> dict[int, Task]:
    """By the operation's index, as if no memory were ever reused."""

    def address_of(buffer: int) -> int:
        return externals[buffer] if buffer < 0 else (buffer + 1) * _BUFFER_SPACING

    def task(operation: Operation) -> Task:
        made = (Access.of_block(address_of(place.buffer), _BUFFER_SPACING) for _, place in operation.made)
        found = task_of(operation, address_of, made)
        return found._replace(may_be_dependent=bool(found.early_reads))

    return {
        index: Task(barrier="it runs on the host") if index in barriers else task(operations[index])
        for index in indices
        if does_work(operations[index])
    }


def _name(operator: Any) -> str:
    return private.schema(operator).name if isinstance(operator, private.Operator) else ""


@cache
def _parameters(operator: private.Operator) -> dict[str, tuple[int, Any]]:
    return {it.name: (at, it.default_value) for at, it in enumerate(private.schema(operator).arguments)}


def _argument(operation: Operation, name: str) -> Any:
    if (found := _parameters(operation.operator).get(name)) is None:
        return None
    position, default = found
    return operation.args[position] if position < len(operation.args) else operation.kwargs.get(name, default)


def _accesses(places: Iterable[Place], address_of: Callable[[int], int]) -> list[Access]:
    found = []
    for place in places:
        layout = place.layout
        if 0 not in layout.shape:
            span, run, repeats = _geometry(layout.shape, layout.strides, layout.dtype.itemsize)
            start = address_of(place.buffer) + place.offset * layout.dtype.itemsize
            found.append(Access(start, start + span, run, repeats, place.written))
    return found


@lru_cache(maxsize=4096)
def _geometry(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, int, tuple[tuple[int, int], ...]]:
    span, run, repeats = itemsize, itemsize, list[tuple[int, int]]()
    for stride, count in sorted(zip(strides, shape, strict=True)):
        span += (count - 1) * stride * itemsize
        if count > 1 and (repeats or stride * itemsize > run):
            repeats.append((count, stride * itemsize))
        elif not repeats:
            run = span
    return span, run, tuple(repeats)
