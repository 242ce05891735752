"""Loads a model and its draft model, if it has one. Both are checked and sized before either takes memory."""

import os
from itertools import accumulate, chain
from typing import NamedTuple

import torch

from graphsafe.engine.progress import progress_bar
from graphsafe.errors import CheckpointError
from graphsafe.models.checkpoint import Checkpoint
from graphsafe.models.model import Model


class Outline(NamedTuple):
    model: Model  # On the meta device.
    weight_bytes: int


class Models:
    def __init__(
        self, checkpoint: Checkpoint, draft: str | os.PathLike[str] | None, dtype: torch.dtype, *, dummy: bool
    ) -> None:
        self._dtype, self._dummy = dtype, dummy
        self._checkpoints: list[Checkpoint] = []
        self.outlines: list[Outline] = []
        self.target = self._add(checkpoint)
        try:
            self.draft = None if draft is None else self._add(Checkpoint(draft))
        except CheckpointError as error:
            raise CheckpointError(f"the draft model: {error}") from None

    def load(self, device: torch.device) -> tuple[Model, Model | None]:
        built = [it.build(self._dtype, device, dummy=self._dummy) for it in self._checkpoints]
        with progress_bar("Loading weights", sum(weights.nbytes for _, weights in built)) as show:
            for loaded in accumulate(chain.from_iterable(weights.fill() for _, weights in built)):
                show(loaded)
        return built[0][0], built[1][0] if self.draft else None

    def _add(self, checkpoint: Checkpoint) -> Outline:
        model, weights = checkpoint.build(self._dtype, torch.device("meta"), dummy=self._dummy)
        self._checkpoints.append(checkpoint)
        self.outlines.append(Outline(model, weights.nbytes))
        return self.outlines[-1]
