"""Made-up inputs that show leaks which real ones can hide, as positive numbers hide a zero from `max`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import torch

from graphsafe.runtime.call import Call
from graphsafe.runtime.memory import storage_address
from graphsafe.runtime.operators import checks_values
from graphsafe.runtime.trace import Trace

_MASKED_OUT = -1e4  # An additive mask holds this or less.


def takes_made_up_data(trace: Trace) -> bool:
    """False if code that cannot be seen might crash on it, or a section would keep it."""
    return not (trace.opaque or trace.writes_unseen or trace.has_sections)


def data_among(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those that do not look like masks, which must keep their meaning."""
    return [it for it in tensors if not (it.is_complex() or _looks_like_a_mask(it))]


def probes(
    call: Call, varied: Sequence[torch.Tensor], dims: Mapping[int, Collection[int]], trace: Trace
) -> Iterator[Call]:
    """The call with other values in the `varied` tensors. `dims` has their padded dimensions, by id."""
    numbers = [it for it in varied if it.is_floating_point()]
    indices = [] if trace.written else [it for it in varied if not it.is_floating_point()]
    made = [{id(it): _first_repeated(it, dims[id(it)]) for it in indices}]
    if not _reaches_a_check(trace, numbers):
        made += [{id(it): _offset_noise(it, sign) for it in numbers} for sign in (1, -1)]
    for replaced in filter(None, made):
        tensors = [replaced.get(id(it), it) for it in call.tensors]
        yield call.with_leaves(tensors, call.generators, call.objects)


def _looks_like_a_mask(tensor: torch.Tensor) -> bool:
    values = tensor.float()
    return bool(((values == 0) | (values == 1) | (values <= _MASKED_OUT)).all())


def _first_repeated(tensor: torch.Tensor, dims: Collection[int]) -> torch.Tensor:
    """Any other index might be out of range."""
    first = tensor[tuple(slice(1 if dim in dims else None) for dim in range(tensor.ndim))]
    return torch.empty_like(tensor).copy_(first)


def _offset_noise(tensor: torch.Tensor, sign: int) -> torch.Tensor:
    draw = partial(torch.randn, device="cpu", dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    scale = float(tensor.float().nan_to_num(0, 0, 0).abs().mean()) or 1.0
    return torch.empty_like(tensor).copy_((draw(tensor.shape) / 4 + 2) * (sign * scale))


def _reaches_a_check(trace: Trace, tensors: Sequence[torch.Tensor]) -> bool:
    """True if their values may become an index or a probability. On a GPU, a bad one ends the process."""
    addresses = set(map(storage_address, tensors))
    reached = {buffer for buffer, address in trace.addresses.items() if address in addresses}
    for operation in trace.operations:
        places = operation.places()
        if any(it.buffer in reached for it in places):
            if checks_values(operation.operator):
                return True
            reached.update(it.buffer for it in places if it.written)
            reached.update(it.buffer for _, it in operation.made)
    return False
