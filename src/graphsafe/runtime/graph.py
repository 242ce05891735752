"""A captured call, ready to be replayed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graphsafe.runtime.backend import Backend, Executable
from graphsafe.runtime.call import Call
from graphsafe.runtime.gain import Stopwatch
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.inputs import Inputs
from graphsafe.runtime.loans import Loans
from graphsafe.runtime.results import Results
from graphsafe.runtime.section import Binding
from graphsafe.runtime.tracing.warned import Warned
from graphsafe.runtime.versions import Bumps


@dataclass(frozen=True, slots=True)
class Graph:
    backend: Backend
    executable: Executable
    inputs: Inputs
    results: Results
    binding: Binding
    held: list[object]  # Everything else that it touches.
    nbytes: int  # Outside the back end's pool.
    warnings: Sequence[Warned]  # Those that come before its first section.
    bumps: Bumps | None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def streams(self) -> int:
        return max((schedule.streams for schedule in self.executable.schedules), default=1)

    def replay(self, call: Call, state: Snapshot, loans: Loans | None) -> Any:
        for warned in self.warnings:
            warned.issue()
        self.backend.take_turn()
        self.inputs.load(call)
        binding = self.binding
        binding.call, binding.state = call, state
        try:
            self.executable.replay()
        finally:  # A section, or an operator on the tape, may raise after earlier work has written.
            binding.call = None
            self.inputs.copy_back(call)
            if self.bumps is not None:
                self.bumps.apply(call, state)
            if loans is not None:
                loans.expire()
        return self.results.hand_out(call, state, loans)
