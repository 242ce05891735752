"""A checkpoint: its settings at once, and its model on request."""

import os
from functools import cached_property
from typing import Any, NamedTuple

import torch

from graphsafe.errors import CheckpointError, InputError, brief
from graphsafe.models.config import parse_config, read_json
from graphsafe.models.families import CONVERSIONS, find_family
from graphsafe.models.layout import Layout
from graphsafe.models.looped_config import LOOPED_FAMILIES
from graphsafe.models.model import Model
from graphsafe.models.source import Source
from graphsafe.models.tensor_files import TensorFiles
from graphsafe.models.weights import Weights

_ON_HOST = Layout(torch.device("cpu"))


class Built(NamedTuple):
    model: Model
    weights: Weights


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self._source = Source(model, revision)
        self.folder = self._source.folder
        self.raw_config = read_json(self.folder / "config.json")
        for convert in CONVERSIONS:
            self.raw_config = convert(self.raw_config)
        self.family, found = find_family(self.raw_config)
        self.config, self._builder = parse_config(self.raw_config, self.family, found.options), found.build
        self.end_tokens = found.end_tokens
        generation = self.folder / "generation_config.json"
        self.generation_config: dict[str, Any] = read_json(generation) if generation.exists() else {}

    def set_loops(self, loops: int | None, *, shared_plane: bool) -> None:
        """`loops` replaces the depth that the config gives."""
        if self.family in LOOPED_FAMILIES:
            self.config.update({"loops": loops or self.config.loops, "shared_plane": shared_plane})
        elif loops or shared_plane:
            raise InputError(
                f"{'loops' if loops else 'loop_cache'} needs a looped model, and {self.family} is not"
            )

    @cached_property
    def _files(self) -> TensorFiles:
        return TensorFiles(self._source.fetch_weights())

    def outline(self, dtype: torch.dtype, layout: Layout = _ON_HOST, *, dummy: bool = True) -> Built:
        """The model with every tensor checked. It takes no memory, and tells how much it would."""
        weights = Weights(None if dummy else self._files, dtype, layout, outline=True)
        if not isinstance(model := self._builder(self.config, weights), Model):
            raise InputError(
                f"the builder of {self.family} must return parts.decoder(...), not {brief(model)}"
            )
        return Built(model, weights)

    def build(self, dtype: torch.dtype, layout: Layout, *, dummy: bool) -> Built:
        """The model with every tensor allocated. `Weights.fill` makes it usable."""
        weights = Weights(None if dummy else self._files, dtype, layout, outline=False)
        try:
            return Built(self._builder(self.config, weights), weights)
        except torch.OutOfMemoryError:
            device, placed = weights.device, f"{weights.bytes_on[weights.device] / 2**30:.1f} GiB"
            raise CheckpointError(f"the weights do not fit on {device}: it was full after {placed}") from None
