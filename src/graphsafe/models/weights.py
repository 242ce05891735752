"""A model asks for its tensors by name. All are checked first, and only then filled."""

import logging
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from graphsafe.errors import CheckpointError, brief

_HEAD = "lm_head.weight"
_MAX_ELEMENTS = 1 << 48
_DUMMY_DEVIATION = 0.02
_DUMMY_EXPONENTS = 119, 121  # With random codes, these scales give MXFP4 weights about that deviation.
_QUANTIZED_SUFFIXES = ("qweight", ".scales", "_scale", "_scale_inv", "weight_packed", "absmax", "SCB")
_log = logging.getLogger("graphsafe")


class Weights:
    """`stored` is the checkpoint's tensors, or None for random ones."""

    def __init__(self, stored: Mapping[str, Tensor] | None, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.nbytes = 0
        self._stored = None if stored is None else {_bare(name): tensor for name, tensor in stored.items()}
        self._wanted: dict[str, Tensor] = {}
        self._factors: list[tuple[Tensor, float]] = []
        self._duplicates: set[str] = set()
        if packed := next((name for name in stored or () if name.endswith(_QUANTIZED_SUFFIXES)), None):
            raise CheckpointError(
                f"the checkpoint is quantized (it has {brief(packed)}), which is not supported; "
                "use the model's original bf16, fp16 or fp32 checkpoint"
            )

    def has(self, name: str) -> bool:
        return _bare(name) in (self._stored or ())

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if math.prod(shape) > _MAX_ELEMENTS:
            raise CheckpointError(
                f"config.json implies a tensor of shape {brief(list(shape))}, which no device holds"
            )
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def place(self, name: str, view: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """Have a stored tensor fill a view of something from `empty`. `shape` is its own, if that differs."""
        self._check(name, shape or tuple(view.shape), view.dtype)
        self._wanted[_bare(name)] = view
        return view

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.place(name, self.empty(*shape, dtype=dtype))

    def scale(self, view: Tensor, factor: float) -> None:
        """Have it multiplied once it is filled."""
        if factor != 1:
            self._factors.append((view, factor))

    def scale_if_random(self, view: Tensor, factor: float) -> None:
        self.scale(view, factor if self._stored is None else 1)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of several projections of one input, joined for one kernel to do."""
        return self._stack(outputs, "weight", inputs), self._stack(outputs, "bias") if bias else None

    def embedding_and_head(self, name: str, rows: int, columns: int, *, tied: bool) -> tuple[Tensor, Tensor]:
        """A tied pair may be stored under either name or both. If the two differ, they are not tied."""
        stored = self._stored or {}
        embedding, head = stored.get(_bare(name)), stored.get(_HEAD)
        if tied and embedding is not None and head is not None:
            tied = embedding.dtype == head.dtype and torch.equal(embedding, head)
        if not tied:
            return self.take(name, rows, columns), self.take(_HEAD, rows, columns)
        self._duplicates.add(_HEAD)
        shared = self.take(_HEAD if embedding is None and head is not None else name, rows, columns)
        return shared, shared

    def fill(self) -> Iterator[int]:
        """Fill the tensors that were taken, yielding the bytes of each."""
        generator = torch.Generator(self.device).manual_seed(0)
        for name, tensor in self._wanted.items():
            if self._stored is not None:
                source = self._stored[name].reshape(tensor.shape)
                # A copy that also transposes would do so on the host, slowly.
                tensor.copy_(source if tensor.is_contiguous() else source.to(self.device))
            elif tensor.is_floating_point():
                mean = float(tensor.ndim == 1 and name.endswith("weight"))  # Gains lie around one.
                tensor.normal_(mean, _DUMMY_DEVIATION, generator=generator)
            else:
                tensor.random_(
                    *(_DUMMY_EXPONENTS if name.endswith("scales") else (0, 256)), generator=generator
                )
            yield tensor.nbytes
        for view, factor in self._factors:
            view.mul_(factor)
        extra = (self._stored or {}).keys() - self._wanted.keys() - self._duplicates
        if unused := sorted(name for name in extra if not name.endswith(("inv_freq", "freqs_cis"))):
            _log.warning("config.json has no use for %d stored tensors, such as %r", len(unused), unused[0])

    def _stack(self, outputs: Mapping[str, int], suffix: str, *tail: int) -> Tensor:
        whole = self.empty(sum(outputs.values()), *tail)
        for name, part in zip(outputs, whole.split(list(outputs.values())), strict=True):
            self.place(f"{name}.{suffix}", part)
        return whole

    def _check(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if self._stored is None:
            return
        found = self._stored.get(_bare(name))
        if found is None:
            raise CheckpointError(f"the checkpoint lacks the tensor {name}")
        if not dtype.is_floating_point and found.dtype != dtype:
            raise CheckpointError(f"tensor {name} is {found.dtype}, and must be {dtype}")
        if dtype.is_floating_point and not found.is_floating_point():
            raise CheckpointError(f"tensor {name} is {found.dtype}; quantized weights are not supported")
        if found.shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(found.shape)}, but config.json implies {list(shape)}"
            )


def _bare(name: str) -> str:
    """Checkpoints saved from a base model, or from inside a wrapper, differ in their prefixes."""
    return (
        name.removeprefix("module.")
        .removeprefix("_orig_mod.")
        .removeprefix("model.")
        .removeprefix("backbone.")
    )
