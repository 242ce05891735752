"""What an operator call writes, and whether a graph can hold it."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from graphsafe.runtime import private

_NORMS_THAT_WRITE = {"aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm"}
_STATISTICS_UPDATES = {
    "aten::batch_norm_update_stats": 1,
    "aten::batch_norm_gather_stats": 3,
    "aten::batch_norm_gather_stats_with_counts": 3,
}
_INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
_RESIZING = {"aten::resize_", "aten::resize_as_"}
# They read a status or a bound back to the host, and carry no tag that says so.
_UNTAGGED_READS = {"aten::_linalg_check_errors", "aten::_assert_scalar", "aten::_pack_padded_sequence"}
_UPLOADING = {"aten::_to_copy", "aten::copy_", "aten::where", *_INDEXING}
_UNPAIRED = {
    "c10d::send",
    "c10d::recv_",
    "c10d::recv_any_source_",
    "c10d::barrier",
    "c10d::monitored_barrier_",
}
# On a CPU these raise for some values. On a GPU the same values end the process.
_CHECKING = re.compile(
    r"aten::_?(index|embedding|gather|scatter|take|put|nll_loss|multi|binary_cross|bernoulli|normal|poisson"
    r"|assert_async|floor_divide|remainder|fmod|max_unpool|searchsorted|ctc)\w*"
)
LIFT = torch.ops.aten.lift_fresh.default  # Announces a tensor that was just built from Python data.
_MASKED_FILLS = (torch.ops.aten.masked_fill_.Tensor, torch.ops.aten.masked_fill.Tensor)
_INDEX_FILLS = (torch.ops.aten.index_fill_.int_Tensor, torch.ops.aten.index_fill.int_Tensor)
_LAYOUT_QUERIES = {"aten::_fused_sdp_choice", "aten::is_same_size", "aten::is_pinned"}
_NOT_TENSORS = {int, float, bool, type(None)}
_MASKS = (torch.bool, torch.uint8)


class Kind(enum.Enum):
    COMPOSITE = enum.auto()  # A recipe of other operators.
    VIEW = enum.auto()  # The layouts in a log say all that it does.
    BOOKKEEPING = enum.auto()
    OTHER = enum.auto()


_KINDS: dict[int, tuple[Kind, object]] = {}  # By id, since an operator's hash is written in Python.


def kind_of(operator: object) -> Kind:
    known = _KINDS.get(id(operator))
    if known is None:
        known = _KINDS[id(operator)] = _classify(operator), operator
    return known[0]


def _classify(operator: object) -> Kind:
    if getattr(operator, "namespace", None) in ("profiler", "prim"):
        return Kind.BOOKKEEPING
    if not isinstance(operator, private.Operator):
        return Kind.OTHER
    if private.is_composite(operator):
        return Kind.COMPOSITE
    logged = operator in (LIFT, torch.ops.aten.as_strided.default)
    return Kind.VIEW if is_view(operator) and not logged else Kind.OTHER


class Routine:
    """Python that stands in a log as one operator. It is given one list, and returns its new tensors."""

    namespace = "graphsafe.routine"
    tags = ()


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, (list, tuple)) else ():
        if type(item) in _NOT_TENSORS:
            continue
        found += [item] if type(item) is torch.Tensor else tensors_in(item)
    return found


@cache
def _declared_writes(operator: private.Operator) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(private.schema(operator).arguments)
    return tuple((at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write)


def written_tensors(
    operator: private.Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    name = private.schema(operator).name
    first = 3 if name in _NORMS_THAT_WRITE and args[5] else _STATISTICS_UPDATES.get(name)
    if first is not None:
        return tensors_in([*args[first : first + 2], *kwargs.values()])  # Running statistics, undeclared.
    if operator.namespace == "c10d":  # Collectives declare nothing.
        return tensors_in(args)
    writes = _declared_writes(operator)
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in writes])


def changes_only_layout(operator: Any, *, made_any: bool) -> bool:
    """True for views and their in-place forms, which a log of layouts has no need to run."""
    if operator.namespace != "aten" or made_any:
        return False
    schema = private.schema(operator)
    if torch.Tag.inplace_view in operator.tags:
        return schema.name not in _RESIZING
    return bool(schema.returns) and not _declared_writes(operator)


def is_view(operator: Any) -> bool:
    return operator.namespace == "aten" and operator.is_view


def draws(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def checks_values(operator: Any) -> bool:
    """True if it fails for some values, such as an index that is out of range."""
    return operator.namespace == "aten" and _CHECKING.fullmatch(private.schema(operator).name) is not None


def without_host_read(operator: Any, args: Sequence[Any]) -> Callable[..., torch.Tensor] | None:
    """On a GPU, `masked_fill` reads a tensor's value on the host. This gives the same bits without."""
    if operator not in _MASKED_FILLS or not args[2].is_cuda or args[2].ndim:
        return None

    def fill(x: torch.Tensor, mask: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        filled = torch.where(mask, value.to(x.dtype), x)
        return x.copy_(filled) if operator is _MASKED_FILLS[0] else filled.contiguous()

    return fill


def may_upload(operator: Any) -> bool:
    """True if it copies host tensors among its arguments to the device. Others take their values."""
    return operator.namespace == "aten" and private.schema(operator).name in _UPLOADING


def groups_of(operator: Any, args: Sequence[Any]) -> list[Any]:
    """The process groups whose other ranks take part in this call."""
    if operator.namespace == "c10d":
        return [group for value in args if (group := private.process_group(value)) is not None]
    if operator.namespace == "_c10d_functional":
        named = zip(private.schema(operator).arguments, args, strict=False)
        return [private.process_group_named(value) for it, value in named if it.name == "group_name"]
    return []


def hazard_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, str] | None:
    """The hazard and reason that keep this call out of a graph, if there is one."""
    if not isinstance(operator, private.Operator):
        return "H8", f"{operator} runs functions that cannot be observed"
    tensors = tensors_in([*args, *kwargs.values()])
    if found := hazard_of_operands(operator, tensors):
        return found
    name = private.schema(operator).name
    if operator.namespace == "c10d":
        return ("H29", f"{operator} makes the host wait for another rank") if name in _UNPAIRED else None
    if _returns_host_value(operator) or (operator in _INDEX_FILLS and args[3].is_cuda):
        return "H1", f"{operator} reads a tensor's value on the host"
    if _has_dynamic_shape(name, operator, args, kwargs):
        return "H1", f"{operator} works on a number of elements that depends on the data"
    return None


def hazard_of_operands(operator: object, tensors: Sequence[torch.Tensor]) -> tuple[str, str] | None:
    if not all(map(private.is_plain, tensors)):
        return "H8", f"{operator} is given a sparse, nested, quantized or subclassed tensor"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "H26", "gradients are being recorded"
    return None


def fills_through_mask(operator: private.Operator, args: Sequence[Any]) -> bool:
    """`x[mask] = number`, which torch runs as `masked_fill_`."""
    if private.schema(operator).name not in _INDEXING or len(args) < 3 or any(args[3:4]):
        return False
    masks = [index.dtype in _MASKS and index.device == args[0].device for index in tensors_in(args[1])]
    return masks == [True] and args[2].numel() == 1 and args[2].is_cpu


@cache
def _returns_host_value(operator: private.Operator) -> bool:
    schema = private.schema(operator)
    if torch.Tag.data_dependent_output in operator.tags or schema.name in _UNTAGGED_READS:
        return True
    plain_results = all("Tensor" not in str(result.type) for result in schema.returns)
    if operator.namespace == "aten":  # Beside tensors, its numbers are sizes.
        return bool(schema.returns) and plain_results and schema.name not in _LAYOUT_QUERIES
    return any("Tensor" not in str(result.type) for result in schema.returns)


def _has_dynamic_shape(
    name: str, operator: private.Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    if name in _INDEXING:
        masked = any(index.dtype in _MASKS for index in tensors_in(args[1]))
        return masked and not fills_through_mask(operator, args)
    if name == "aten::repeat_interleave":
        return kwargs.get("output_size") is None
    return torch.Tag.dynamic_output_shape in operator.tags
