"""Compares all that two runs of one call leave behind: results, written tensors and generators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphsafe.runtime import closeness, divergence
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.journal import Journal, Storage
from graphsafe.runtime.memory import Layout, as_bytes
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.structure import Shape, leaves, take_apart


class Run(NamedTuple):
    function: Callable[..., Any]
    call: Call


class Aftermath(NamedTuple):
    shape: Shape
    tensors: list[torch.Tensor]
    storages: dict[int, torch.Tensor]  # Their bytes, by the journal's keys.
    generators: dict[int, torch.Tensor]


@dataclass
class Comparison:
    """Both runs start from what the `journal` has saved."""

    journal: Journal
    call: Call
    state: Snapshot
    same_kernels: bool
    spare: Sequence[torch.Tensor] = ()

    def aftermath(self, result: object, *, copy: bool) -> Aftermath:
        """Of the run that has just ended. It needs a `copy` to outlast the other run."""
        given, keep = set(map(id, self.call.objects)), torch.clone if copy else torch.detach

        def lasting(value: object) -> bool:
            return id(value) in given or not (torch.is_tensor(value) or self.state.number_of(value) is None)

        shape, parts = take_apart(result, lasting)
        storages = {at: keep(as_bytes(storage)) for at, (storage, _) in self.journal.saved.items()}
        generators = {at: it.get_state() for at, (it, _) in self.journal.generators.items()}
        return Aftermath(shape, [*map(keep, parts.tensors)], storages, generators)

    def return_to(self, aftermath: Aftermath) -> None:
        for at, (storage, before) in self.journal.saved.items():
            self.journal.put_back(storage, aftermath.storages.get(at, before))
        for at, (generator, before) in self.journal.generators.items():
            generator.set_state(aftermath.generators.get(at, before))

    def symptoms(self, found: Aftermath, expected: Aftermath) -> Iterator[str]:
        if found.shape != expected.shape:
            yield "it returns another structure, or other Python values"
            return
        for path, leaf in leaves(found.shape, "result"):
            if leaf[0] == "tensor" and (gap := self._gap(found.tensors[leaf[1]], expected.tensors[leaf[1]])):
                yield f"`{path}` {gap}"
        for at, (storage, before) in self.journal.saved.items():
            ours, theirs = (it.storages.get(at, before) for it in (found, expected))
            if len(ours) != len(theirs):
                continue
            span = self.journal.spans[at]
            ours, theirs = self._without_spare(storage, ours, theirs)[span], theirs[span]
            if not torch.equal(ours, theirs):
                dtype, name = self._identify(storage)
                dtype = self.journal.dtypes.get(at, dtype)
                whole = span.start % dtype.itemsize == 0
                dtype, usable = dtype if whole else torch.uint8, len(ours) - len(ours) % dtype.itemsize
                if gap := self._gap(ours[:usable].view(dtype), theirs[:usable].view(dtype)):
                    yield f"what it leaves in {name} {gap}"
        for at, (_, before) in self.journal.generators.items():
            if not torch.equal(*(it.generators.get(at, before) for it in (found, expected))):
                yield "it leaves a random generator in another state"

    def locate(
        self, mismatch: Fallback, graphed: Run, eager: Run, cuts: Sequence[tuple[int, int]], budget: int
    ) -> tuple[Any, Fallback]:
        """Run both again, operation by operation, the eager one last. They must have no side effects."""
        padded = divergence.Values(budget)
        real = divergence.Values(budget, padded, cuts)
        for observer, run in ((padded, graphed), (real, eager)):
            self.journal.restore()
            result = observer.run(*run)
        if real.finding:
            reason = f"{mismatch.reason}; {real.finding[0]}"
            mismatch = Fallback(mismatch.hazard, reason, *real.finding[1], mismatch.remedy)
        return result, mismatch

    def _without_spare(self, storage: Storage, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
        """Our bytes of a storage, with theirs in the parts that padding is aimed at."""
        parts = [it for it in self.spare if it.untyped_storage() is storage]
        ours = ours.clone() if parts else ours
        for part in parts:
            layout, offset = Layout.of(part), int(part.storage_offset())
            layout.view(ours.untyped_storage(), offset).copy_(layout.view(theirs.untyped_storage(), offset))
        return ours

    def _identify(self, storage: Storage) -> tuple[torch.dtype, str]:
        for path, tensor in self.state.named_tensors():
            if tensor.untyped_storage() is storage:
                return tensor.dtype, f"`{path}`"
        argument = any(tensor.untyped_storage() is storage for tensor in self.call.tensors)
        return torch.uint8, "an argument" if argument else "a tensor"

    def _gap(self, found: torch.Tensor, expected: torch.Tensor) -> str | None:
        return closeness.difference(found, expected, same_kernels=self.same_kernels)
