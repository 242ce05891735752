"""Loads a model and its draft model, if it has one. Both are checked and sized before either takes memory."""

import os
from itertools import accumulate, chain

import torch

from graphsafe.engine.progress import progress_bar
from graphsafe.errors import CheckpointError
from graphsafe.models.checkpoint import Built, Checkpoint
from graphsafe.models.layout import Layout
from graphsafe.models.model import Model


class Models:
    """The draft model is small, so all of it lies on the main device of every rank."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        draft: str | os.PathLike[str] | None,
        dtype: torch.dtype,
        layout: Layout,
        *,
        dummy: bool,
    ) -> None:
        self._dtype, self._dummy = dtype, dummy
        self._shows_progress = layout.ranks is None or layout.ranks.leads
        self._sources: list[tuple[Checkpoint, Layout]] = []
        self.outlines: list[Built] = []
        self.target = self._add(checkpoint, layout)
        try:
            self.draft = None if draft is None else self._add(Checkpoint(draft), Layout(layout.device))
        except CheckpointError as error:
            raise CheckpointError(f"the draft model: {error}") from None

    @property
    def uses_host(self) -> bool:
        """Whether the CPU does some of a step's arithmetic."""
        return any(device.type == "cpu" for device in self.target.weights.bytes_on)

    def load(self) -> tuple[Built, Model | None]:
        built = [it.build(self._dtype, layout, dummy=self._dummy) for it, layout in self._sources]
        total = sum(weights.nbytes for _, weights in built)
        with progress_bar("Loading weights", total, enabled=self._shows_progress) as show:
            for loaded in accumulate(chain.from_iterable(weights.fill() for _, weights in built)):
                show(loaded)
        return built[0], built[1].model if self.draft else None

    def _add(self, checkpoint: Checkpoint, layout: Layout) -> Built:
        self.outlines.append(checkpoint.outline(self._dtype, layout, dummy=self._dummy))
        self._sources.append((checkpoint, layout))
        return self.outlines[-1]
