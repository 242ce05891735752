"""A model asks for its tensors by name. All are checked first, and only then filled."""

import logging
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from graphsafe.errors import CheckpointError, brief

_HEAD = "lm_head.weight"
_DUMMY_DEVIATION = 0.02
_QUANTIZED_SUFFIXES = ("qweight", "scales", "_scale", "_scale_inv", "weight_packed", "absmax", "SCB")
_log = logging.getLogger("graphsafe")


class Weights:
    """`stored` is the checkpoint's tensors, or None for random ones."""

    def __init__(self, stored: Mapping[str, Tensor] | None, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._stored = None if stored is None else {_bare(name): tensor for name, tensor in stored.items()}
        self._wanted: dict[str, Tensor] = {}
        self._duplicates: set[str] = set()
        if packed := next((name for name in stored or () if name.endswith(_QUANTIZED_SUFFIXES)), None):
            raise CheckpointError(
                f"the checkpoint is quantized (it has {brief(packed)}), which is not supported; "
                "use the model's original bf16, fp16 or fp32 checkpoint"
            )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._wanted.values())

    def take(self, name: str, *shape: int) -> Tensor:
        return self._stack({name: shape[0]}, *shape[1:])

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of several projections of one input, joined for one kernel to do."""
        weight = self._stack({f"{name}.weight": rows for name, rows in outputs.items()}, inputs)
        return weight, self._stack({f"{name}.bias": rows for name, rows in outputs.items()}) if bias else None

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
                tensor.copy_(self._stored[name])
            else:
                mean = float(tensor.ndim == 1 and name.endswith("weight"))  # Gains lie around one.
                tensor.normal_(mean, _DUMMY_DEVIATION, generator=generator)
            yield tensor.nbytes
        extra = (self._stored or {}).keys() - self._wanted.keys() - self._duplicates
        if unused := sorted(name for name in extra if not name.endswith("inv_freq")):
            _log.warning("config.json has no use for %d stored tensors, such as %r", len(unused), unused[0])

    def _stack(self, parts: Mapping[str, int], *tail: int) -> Tensor:
        for name, rows in parts.items():
            self._check(name, (rows, *tail))
        whole = torch.empty(sum(parts.values()), *tail, dtype=self.dtype, device=self.device)
        self._wanted.update(zip(map(_bare, parts), whole.split(list(parts.values())), strict=True))
        return whole

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if self._stored is None:
            return
        found = self._stored.get(_bare(name))
        if found is None:
            raise CheckpointError(f"the checkpoint lacks the tensor {name}")
        if not found.is_floating_point():
            raise CheckpointError(f"tensor {name} is {found.dtype}; quantized weights are not supported")
        if found.shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(found.shape)}, but config.json implies {list(shape)}"
            )


def _bare(name: str) -> str:
    """Checkpoints saved from a base model, or from inside a wrapper, differ in their prefixes."""
    return name.removeprefix("module.").removeprefix("_orig_mod.").removeprefix("model.")
