"""Made-up inputs that show leaks which real ones can hide, as positive numbers hide a zero from `max`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch

from graphsafe.runtime.call import Call
from graphsafe.runtime.memory import storage_address
from graphsafe.runtime.operators import checks_values
from graphsafe.runtime.structure import leaves, take_apart
from graphsafe.runtime.trace import Trace

_MASKED_OUT = -1e4  # An additive mask holds this or less.
_MAX_MIXED_SIGNS = 2
_BY_INDEX = re.compile(r"aten\._?(index|embedding|gather|scatter|take|put|nll_loss)")


def takes_made_up_data(trace: Trace) -> bool:
    """False if code that cannot be seen might crash on it."""
    return not (trace.opaque or trace.writes_unseen)


def takes_made_up_lengths(call: Call, padded: Collection[int]) -> bool:
    """False if an argument may hold a length or a position. `padded` has the ids of the padded tensors."""
    shape = take_apart([*call.args, *call.kwargs.values()])[0]
    numbers = (leaf[2] for _, leaf in leaves(shape, "") if leaf[0] == "atom")
    if any(type(it) is int and it > 1 for it in numbers):
        return False
    return not any(_is_whole(it.dtype) for it in call.tensors if id(it) not in padded)


def data_among(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those that do not look like masks, which must keep their meaning."""
    return [it for it in tensors if not (it.is_complex() or _looks_like_a_mask(it))]


def probes(
    call: Call, varied: Sequence[torch.Tensor], dims: Mapping[int, Collection[int]], trace: Trace
) -> Iterator[Call]:
    """The call with other values in the `varied` tensors. `dims` has their padded dimensions, by id."""
    numbers = [it for it in varied if it.dtype.is_signed and not _reaches_a_check(trace, [it])]
    indices = [] if trace.written else [it for it in varied if not it.is_floating_point()]
    made = [{id(it): _first_repeated(it, dims[id(it)]) for it in indices}]
    alone = [[it] for it in numbers[:_MAX_MIXED_SIGNS] if len(numbers) > 1]
    for negative in (set(map(id, it)) for it in ([], numbers, *alone)):
        made.append({id(it): _offset_noise(it, -1 if id(it) in negative else 1) for it in numbers})
    for replaced in filter(None, made):
        tensors = [replaced.get(id(it), it) for it in call.tensors]
        yield call.with_leaves(tensors, call.generators, call.objects)


def fill_unused(state: Iterable[torch.Tensor], trace: Trace) -> None:
    """A cache starts as zeros, where it does not show that padding has written zeros over live entries."""
    with torch.inference_mode():
        for tensor in state:
            if tensor.is_floating_point() and tensor.itemsize > 1 and not _reaches_a_check(trace, [tensor]):
                tensor.masked_fill_(tensor == 0, 0.5)


def _looks_like_a_mask(tensor: torch.Tensor) -> bool:
    values = tensor.float()
    is_blank = tensor.is_floating_point() and not values.any()  # As warm-up inputs are.
    return not is_blank and bool(((values == 0) | (values == 1) | (values <= _MASKED_OUT)).all())


def _first_repeated(tensor: torch.Tensor, dims: Collection[int]) -> torch.Tensor:
    """Any other index might be out of range."""
    first = tensor[tuple(slice(1 if dim in dims else None) for dim in range(tensor.ndim))]
    return torch.empty_like(tensor).copy_(first)


def _offset_noise(tensor: torch.Tensor, sign: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(tensor.shape, device="cpu", dtype=torch.float32, generator=generator)
    scale = float(tensor.float().nan_to_num(0, 0, 0).abs().mean()) or 1.0
    return torch.empty_like(tensor).copy_((noise / 4 + 2) * (sign * scale))


def _reaches_a_check(trace: Trace, tensors: Sequence[torch.Tensor]) -> bool:
    """True if their values may become an index or a probability. On a GPU, a bad one ends the process."""
    addresses = set(map(storage_address, tensors))
    reached = {buffer for buffer, address in trace.addresses.items() if address in addresses}
    for operation in trace.operations:
        places = operation.places()
        if found := [it for it in places if it.buffer in reached]:
            is_only_data = _BY_INDEX.match(str(operation.operator)) and not any(
                _is_whole(it.layout.dtype) for it in found
            )
            if checks_values(operation.operator) and not is_only_data:
                return True
            reached.update(it.buffer for it in places if it.written)
            reached.update(it.buffer for _, it in operation.made)
    return False


def _is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
