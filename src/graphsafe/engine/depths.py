"""Turns a request's options into how deep it goes in a looped model."""

from __future__ import annotations

from dataclasses import dataclass

from graphsafe.engine.params import SamplingParams
from graphsafe.engine.plans import Looping
from graphsafe.errors import InputError, require_integer
from graphsafe.models.looped import Looped

_OPTIONS = "exit_threshold", "min_loops", "max_loops"


@dataclass(frozen=True)
class Depths:
    loops: int
    exit_threshold: float
    gated: bool
    starts_at_random: bool

    @staticmethod
    def of(model: Looped) -> Depths:
        return Depths(model.loops, model.exit_threshold, model.gate is not None, model.adapter is not None)

    def check(self, params: SamplingParams) -> None:
        most = params.max_loops or self.loops
        if most > self.loops:
            raise InputError(
                f"max_loops={most} exceeds the {self.loops} loops that the model was loaded with",
                field="max_loops",
            )
        require_integer("min_loops", params.min_loops or 1, 1, most)

    def looping(self, params: SamplingParams, prompt_length: int) -> Looping:
        least, most = params.min_loops or 1, params.max_loops or self.loops
        threshold = self.exit_threshold if params.exit_threshold is None else params.exit_threshold
        # A saturated gate can round its sum up to 1, which must not count as reaching it.
        fixed = least == most or (threshold >= 1 if self.gated else threshold == 0)
        # The seed as it was given, so that requests that share it share their prefixes too.
        seed = ((params.seed or 0) + 2**63) % 2**64 - 2**63 if self.starts_at_random else 0
        return Looping(least, most, None if fixed else threshold, seed, prompt_length)


def require_no_loop_options(params: SamplingParams) -> None:
    for name in _OPTIONS:
        if getattr(params, name) is not None:
            raise InputError(f"{name} needs a looped model, and this one is not", field=name)
