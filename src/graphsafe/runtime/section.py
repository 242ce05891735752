"""One call of an `@eager` function, as a graph holds it: what it is given, and what it must return."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from graphsafe.errors import HazardError
from graphsafe.runtime import private
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.memory import Group, Layout, allocate, copies_of, copy_values, overlaps
from graphsafe.runtime.modes import Modes
from graphsafe.runtime.operators import Routine
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.results import object_source
from graphsafe.runtime.source import Location
from graphsafe.runtime.structure import Builder, Flattener, Shape, TooDeepError, is_plain_object, leaves
from graphsafe.runtime.tracing.warned import Warned

Tensors = Sequence[torch.Tensor]
Handler = Callable[[Callable[..., Any], Any, Any], Any]
_ONLY_TENSORS = "return None, or tensors whose shapes do not change; make the rest of the function eager too"


class SectionError(HazardError):
    """A section broke its contract in a replay, where the call can no longer go on eagerly."""


class OnDevice(NamedTuple):
    """A Python number on its way through a graph."""

    exact: torch.Tensor


class _Interception(threading.local):
    handler: Handler | None = None


_interception = _Interception()


@contextmanager
def intercepted(handler: Handler | None) -> Iterator[None]:
    """Have the handler run this thread's sections."""
    before = _interception.handler
    try:
        _interception.handler = handler
        yield
    finally:
        _interception.handler = before


def _invoke(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args = [it.exact.item() if type(it) is OnDevice else it for it in args]
    kwargs = {name: it.exact.item() if type(it) is OnDevice else it for name, it in kwargs.items()}
    handler = _interception.handler
    return function(*args, **kwargs) if handler is None else handler(function, args, kwargs)


class Request(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    borrow: bool
    made_in_call: bool  # `eager` was applied inside the graphed function.
    location: Location

    def run(self) -> Any:
        return _invoke(self.function, self.args, self.kwargs)


class Binding:
    """The call that is being replayed. Its objects take the place of the captured call's."""

    call: Call | None = None
    state: Snapshot | None = None


@dataclass
class Returns:
    """What a section returned when it was observed."""

    shape: Shape
    layouts: list[Layout]
    groups: tuple[Group, ...] = ()
    # Results that must be the very memory of an argument or of state, because it is written later.
    aliases: dict[int, Callable[[Tensors], torch.Tensor]] = field(default_factory=dict)

    def allocate(self) -> list[torch.Tensor]:
        """Room for the results that are not aliases."""
        return [it for at, it in enumerate(allocate(self.layouts, self.groups)) if at not in self.aliases]


class Section(Routine):
    """`tensors` are those of its arguments that are not state. The caller takes them over."""

    def __init__(self, request: Request, call: Call, state: Snapshot, binding: Binding) -> None:
        self.location, self._borrow, self._binding, self._modes = (
            request.location,
            request.borrow,
            binding,
            Modes.current(),
        )
        self.returns = Returns(("atom", type(None), None), [])
        self.problem: Fallback | None = None
        self.warnings: list[Warned] = []  # What the function issues between this section and the next.
        function, args = request.function, request.args
        if request.made_in_call and isinstance(function, types.MethodType):
            args = (function.__self__, *args)
            function = function.__func__
        held = {id(it) for it in call.generators}
        if not request.made_in_call or _stands_alone(function):
            held.add(id(function))
        kept = held | {id(it) for it in call.objects}
        flattener = Flattener(lambda it: id(it) in kept or state.number_of(it) is not None, is_plain_object)
        try:
            self._shape = flattener.shape_of((function, args, request.kwargs))
        except TooDeepError:
            self._refuse("H12", "is given a value that contains itself")
        self.tensors, self._has_containers = flattener.tensors, len(flattener.containers) > 1
        self._sources = [
            _held(it) if id(it) in held else object_source(it, call, state) for it in flattener.objects
        ]
        if None in self._sources:
            stranger = type(flattener.objects[self._sources.index(None)]).__name__
            remedy = "define it outside the function, and give it tensors, values and existing objects"
            self._refuse(
                "H12", f"needs a {stranger} that the call made, which a replay cannot rebuild", remedy
            )
        if any(type(it) is not torch.Tensor or not private.is_plain(it) or vars(it) for it in self.tensors):
            self._refuse("H8", "is given a sparse, nested or subclassed tensor", "give it plain tensors")
        if (mode := private.interceptor() or "").startswith("the TorchFunctionMode"):
            self._refuse("H10", f"runs under {mode}, which a replay would not enter", "enter it in there")
        self._object_ids = set(map(id, flattener.objects))
        self._copied: list[int] = []
        self._groups: tuple[Group, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Section) and (self._shape, self._modes) == (other._shape, other._modes)

    def __str__(self) -> str:
        return "an eager section"

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """As the tape runs it."""
        results = self.replay(tensors)
        copies = self.returns.allocate()
        deliver(copies, results)
        return copies

    def lend_copies_of(self, indices: Collection[int], tensors: Tensors) -> None:
        """The section may keep what it is given, so it must not get memory that the graph reuses."""
        self._copied = [] if self._borrow else sorted(indices)
        self._groups = overlaps([tensors[index] for index in self._copied])

    def replay(self, tensors: Tensors) -> list[torch.Tensor]:
        _, new, problem = self.run(tensors)
        if problem:
            raise SectionError(*problem.error().args)
        for warned in self.warnings:
            warned.issue()
        return new

    def run(self, tensors: Tensors) -> tuple[Any, list[torch.Tensor], Fallback | None]:
        """The result, its tensors other than aliases, and how it broke its contract if it did."""
        call, state = self._binding.call, self._binding.state
        assert call is not None and state is not None
        with self._modes.entered():
            lent = [_in_mode(tensor, self._modes) for tensor in tensors]
            if self._copied:
                for index, copy in zip(
                    self._copied, copies_of([lent[at] for at in self._copied], self._groups), strict=True
                ):
                    lent[index] = copy
            objects = [source(call, state) for source in self._sources if source]
            parts, closed = Builder(lent, objects).build(self._shape), set(map(id, objects))
            before = _contents(parts, closed) if self._has_containers else None
            try:
                result = _invoke(*parts)
            finally:
                with torch.inference_mode():
                    for index in self._copied:
                        copy_values(tensors[index], lent[index])
        if before is not None and _contents(parts, closed) != before:
            return result, [], self._changes_arguments()
        return result, *self._compare(result, lent)

    def observe(self, request: Request, run: Callable[[], Any]) -> tuple[Any, list[torch.Tensor]]:
        """Run it on the real arguments, and learn what it returns."""
        given = request.args, request.kwargs
        before = _contents(given, self._object_ids)
        result = run()
        if _contents(given, self._object_ids) != before:
            self.problem = self.problem or self._changes_arguments()
        flattener = Flattener()
        try:
            shape = flattener.shape_of(result)
        except TooDeepError:
            shape = ("object", 0)
        if any(leaf[0] not in ("tensor", "again") and leaf[-1] is not None for _, leaf in leaves(shape, "")):
            self._refuse("H10", "returns a Python value, which would freeze the code after it", _ONLY_TENSORS)
        elif not all(type(it) is torch.Tensor and private.is_plain(it) for it in flattener.tensors):
            self._refuse("H8", "returns a sparse, nested or subclassed tensor", _ONLY_TENSORS)
        else:
            self.returns = Returns(shape, [*map(Layout.of, flattener.tensors)])
        return result, flattener.tensors

    def rebuild(self, new: Tensors, tensors: Tensors) -> Any:
        """The result that the captured function goes on with."""
        every = list(new)
        for index, alias in sorted(self.returns.aliases.items()):
            every.insert(index, alias(tensors))
        return Builder(every, ()).build(self.returns.shape)

    def raised(self) -> Fallback:
        return self._fallback("H10", "raised, and its caller went on", "catch that inside the section")

    def _compare(self, result: object, lent: Tensors) -> tuple[list[torch.Tensor], Fallback | None]:
        returns, flattener = self.returns, Flattener()
        try:
            same = flattener.shape_of(result) == returns.shape and all(
                map(_fits, flattener.tensors, returns.layouts)
            )
        except TooDeepError:
            same = False
        if not same:
            found = (
                ", ".join(f"{it.dtype}{list(it.shape)}" for it in flattener.tensors) or type(result).__name__
            )
            expected = ", ".join(map(str, returns.layouts)) or "no tensor"
            return [], self._fallback("H1", f"returned {found}, and {expected} before", _ONLY_TENSORS)
        for index, alias in returns.aliases.items():
            if not alias(lent).is_set_to(flattener.tensors[index]):
                remedy = "always return a new tensor, or always the same one"
                return [], self._fallback(
                    "H19", "returned other memory than before, and that is written later", remedy
                )
        return [it for at, it in enumerate(flattener.tensors) if at not in returns.aliases], None

    def _changes_arguments(self) -> Fallback:
        remedy = "have it return tensors, or change only objects that existed before the call"
        return self._fallback("H12", "changes a list, dict or object that it is given", remedy)

    def _fallback(self, hazard: str, reason: str, remedy: str = "") -> Fallback:
        return Fallback(hazard, f"the eager section that is called here {reason}", *self.location, remedy)

    def _refuse(self, hazard: str, reason: str, remedy: str = "") -> None:
        self.problem = self.problem or self._fallback(hazard, reason, remedy)


def deliver(targets: Tensors, results: Tensors) -> None:
    """Copy a step's results to where the graph reads them."""
    with torch.inference_mode():
        for target, result in zip(targets, results, strict=True):
            if result.is_cpu and torch.cuda.is_initialized() and result.is_pinned():
                torch.cuda.current_stream().synchronize()  # A download may still be filling it.
            copy_values(target, result)


def _held(value: object) -> Callable[[Call, Snapshot], object]:
    return lambda *_: value


def _stands_alone(function: Any) -> bool:
    """True for a callable that holds nothing which the call made."""
    if isinstance(function, types.FunctionType):
        return not (function.__closure__ or function.__defaults__ or function.__kwdefaults__)
    if isinstance(function, types.BuiltinFunctionType):
        return isinstance(function.__self__, (types.ModuleType, type, type(None)))
    return isinstance(function, (private.Operator, types.MethodDescriptorType))


def _in_mode(tensor: torch.Tensor, modes: Modes) -> torch.Tensor:
    """An alias that the section may reshape, and write in its own mode."""
    if modes.inference or not tensor.is_inference():
        return tensor.detach()
    return Layout.of(tensor).view(tensor.untyped_storage(), int(tensor.storage_offset()))


def _fits(tensor: torch.Tensor, layout: Layout) -> bool:
    same = private.is_plain(tensor) and (tensor.dtype, tensor.device, tensor.shape) == layout[:3]
    return same and (0 not in layout.strides or tensor.stride() == layout.strides)


def _contents(parts: object, closed: Collection[int]) -> object:
    flattener = Flattener(lambda value: id(value) in closed, is_plain_object)
    try:
        return (
            flattener.shape_of(parts),
            [(id(it), it.shape) for it in flattener.tensors],
            [*map(id, flattener.objects)],
        )
    except TooDeepError:
        return None
