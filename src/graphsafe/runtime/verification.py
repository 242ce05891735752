"""`verify=True`: follows a replay with the eager call, from the same state, and compares the two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphsafe.runtime import divergence
from graphsafe.runtime.comparison import Comparison, Run
from graphsafe.runtime.first_run import FirstRun
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.journal import Journal
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.section import intercepted
from graphsafe.runtime.section_echo import SectionEcho
from graphsafe.runtime.source import Location
from graphsafe.runtime.trace import Trace
from graphsafe.runtime.tracing.warned import silenced
from graphsafe.runtime.variant import Variant, all_roots


class Verdict(NamedTuple):
    result: Any
    compared: bool = False
    mismatch: Fallback | None = None


@dataclass
class Verification:
    """The eager run comes last, so its result and its state are what the caller is left with."""

    variant: Variant
    graphed: Run  # What the graph stands for: padded, with its scalars on the device.
    eager: Run
    home: Location
    budget: int
    was_replayed: Callable[[], bool]  # Not so if an operator's error had the function run instead.
    cuts: Sequence[tuple[int, int]] = ()  # Each padded size beside the real one.
    spare: Sequence[torch.Tensor] = ()

    def run(self, replay: Callable[[], Any]) -> Verdict:
        journal = Journal(self.budget // 2)  # Each is held twice: as it was, and as the replay left it.
        self.variant.save_state(journal, self.eager.call)
        if not journal.complete:
            return Verdict(replay())
        echo = SectionEcho(journal, self.variant.storages)
        with journal.active(), intercepted(echo.record):
            replayed = replay()
        if not journal.complete or self.variant.graph is None or not self.was_replayed():
            return Verdict(replayed)
        comparison = Comparison(journal, self.eager.call, self.variant.state, self._same_kernels, self.spare)
        found = comparison.aftermath(replayed, copy=True)
        journal.restore()

        state = Snapshot(all_roots(*self.eager), ignored=self.variant.state.ignored)
        with silenced():  # The replay has issued its warnings.
            with journal.active(), intercepted(echo.repeat), journal.listening():
                observer = FirstRun(self.eager.call, state, self.home)
                result, trace = observer.observe(self.eager.function, keyed=True)
            symptom = next(comparison.symptoms(found, comparison.aftermath(result, copy=False)), None)
            mismatch = self._explain([symptom] if symptom else [], trace, echo)
            if (
                mismatch
                and journal.complete
                and not (self._same_kernels or trace.has_sections or trace.side_effects)
            ):
                result, mismatch = comparison.locate(
                    mismatch, self.graphed, self.eager, self.cuts, self.budget
                )
        return Verdict(result, True, mismatch)

    @property
    def _same_kernels(self) -> bool:
        return self.graphed.function is self.eager.function and not self.cuts

    def _explain(self, symptoms: list[str], trace: Trace, echo: SectionEcho) -> Fallback | None:
        # A section may return other strides than the graph keeps, which alone changes the log.
        comparable = self._same_kernels and (symptoms or not trace.has_sections)
        cause = divergence.in_logs(self.variant.trace, trace) if comparable else None
        cause = cause or echo.mismatch
        if not (symptoms or cause):
            return next(iter((*trace.blockers, *trace.side_effects)), None)
        reason = f"the replay is not the eager call: {'; '.join([*symptoms, *([cause[0]] if cause else [])])}"
        where = cause[1] if cause else self.home
        if self.cuts:
            return Fallback("H23", reason, *where)
        if not self._same_kernels:
            return Fallback(
                "H9", reason, *where, "take the number out of data=, or name what else it depends on in key="
            )
        return (
            Fallback("H10", reason, *where) if cause or not trace.opaque else Fallback("H8", reason, *where)
        )
