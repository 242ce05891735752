"""`verify=True`: follows a replay with the eager call, from the same state, and compares the two."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphsafe.runtime import closeness, divergence
from graphsafe.runtime.call import Call
from graphsafe.runtime.first_run import FirstRun
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.journal import Journal, Storage
from graphsafe.runtime.memory import as_bytes
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.section import intercepted
from graphsafe.runtime.section_echo import SectionEcho
from graphsafe.runtime.source import Location
from graphsafe.runtime.structure import Shape, leaves, take_apart
from graphsafe.runtime.trace import Trace
from graphsafe.runtime.variant import Variant, all_roots


class Run(NamedTuple):
    function: Callable[..., Any]
    call: Call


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
    cuts: Sequence[tuple[int, int]] = ()  # Each padded size beside the real one.
    spare: Sequence[torch.Tensor] = ()

    def run(self, replay: Callable[[], Any]) -> Verdict:
        journal = self._journal = self._save_state()
        if not journal.complete:
            return Verdict(replay())
        echo = SectionEcho(journal, self.variant.storages)
        with journal.active(), intercepted(echo.record):
            replayed = replay()
        if not journal.complete or self.variant.graph is None:
            return Verdict(replayed)
        shape, tensors = self._take_apart(replayed)
        tensors = [tensor.clone() for tensor in tensors]
        self._clear_spare()
        written = {at: as_bytes(storage).clone() for at, (storage, _) in journal.saved.items()}
        drawn = [(generator, generator.get_state()) for generator, _ in journal.generators.values()]
        journal.restore()

        state = Snapshot(all_roots(*self.eager), ignored=self.variant.state.ignored)
        with journal.active(), intercepted(echo.repeat), journal.listening():
            result, trace = FirstRun(self.eager.call, state, self.home).observe(
                self.eager.function, keyed=True
            )
        self._clear_spare()
        symptoms = [*self._in_results(shape, tensors, result), *self._in_state(written)]
        if any(not torch.equal(generator.get_state(), after) for generator, after in drawn):
            symptoms.append("it leaves a random generator in another state")
        mismatch = self._explain(symptoms[:1], trace, echo)
        if (
            mismatch
            and not (self._same_kernels or trace.has_sections or trace.side_effects)
            and journal.complete
        ):
            result, mismatch = self._locate(mismatch)
        return Verdict(result, True, mismatch)

    @property
    def _same_kernels(self) -> bool:
        return self.graphed.function is self.eager.function and not self.cuts

    def _save_state(self) -> Journal:
        variant, trace, call = self.variant, self.variant.trace, self.eager.call
        journal = Journal(self.budget // 2)  # Each is held twice: as it was, and as the replay left it.
        if not trace.opaque:
            journal.save(variant.written_storages)
        if trace.opaque or trace.opaque_sections:
            journal.save_tensors(variant.state.writable_tensors(call.tensors))
        elif variant.written_arguments:
            journal.save_tensors(call.tensors)
        journal.save_generators([*trace.generators, *call.generators])
        return journal

    def _clear_spare(self) -> None:
        with torch.inference_mode():
            for tensor in self.spare:
                tensor.zero_()

    def _take_apart(self, result: object) -> tuple[Shape, list[torch.Tensor]]:
        given = set(map(id, self.eager.call.objects))

        def lasting(value: object) -> bool:
            return id(value) in given or (
                not torch.is_tensor(value) and self.variant.state.number_of(value) is not None
            )

        shape, parts = take_apart(result, lasting)
        return shape, parts.tensors

    def _in_results(self, shape: Shape, tensors: list[torch.Tensor], result: object) -> Iterator[str]:
        expected_shape, expected = self._take_apart(result)
        if shape != expected_shape:
            yield "it returns another structure, or other Python values"
            return
        for path, leaf in leaves(shape, "result"):
            if leaf[0] == "tensor" and (found := self._difference(tensors[leaf[1]], expected[leaf[1]])):
                yield f"`{path}` {found}"

    def _in_state(self, written: dict[int, torch.Tensor]) -> Iterator[str]:
        journal = self._journal
        for at, (storage, before) in journal.saved.items():
            after_replay, now = written.get(at, before), as_bytes(storage)
            if len(after_replay) == len(now) and not torch.equal(after_replay, now):
                dtype, name = self._identify(storage)
                dtype = journal.dtypes.get(at, dtype)
                usable = len(now) - len(now) % dtype.itemsize
                if found := self._difference(after_replay[:usable].view(dtype), now[:usable].view(dtype)):
                    yield f"what it leaves in {name} {found}"

    def _identify(self, storage: Storage) -> tuple[torch.dtype, str]:
        for path, tensor in self.variant.state.named_tensors():
            if tensor.untyped_storage() is storage:
                return tensor.dtype, f"`{path}`"
        argument = any(tensor.untyped_storage() is storage for tensor in self.eager.call.tensors)
        return torch.uint8, "an argument" if argument else "a tensor"

    def _difference(self, found: torch.Tensor, expected: torch.Tensor) -> str | None:
        return closeness.difference(found, expected, same_kernels=self._same_kernels)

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

    def _locate(self, mismatch: Fallback) -> tuple[Any, Fallback]:
        """Run both again, operation by operation. The function has no side effects, or it had no graph."""
        padded = divergence.Values(self.budget)
        real = divergence.Values(self.budget, padded, self.cuts)
        for observer, run in ((padded, self.graphed), (real, self.eager)):
            self._journal.restore()
            result = observer.run(*run)
        if real.finding:
            reason = f"{mismatch.reason}; {real.finding[0]}"
            mismatch = Fallback(mismatch.hazard, reason, *real.finding[1], mismatch.remedy)
        return result, mismatch
