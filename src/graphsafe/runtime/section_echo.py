"""Lets a verifying run pass through eager sections without running them again."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from graphsafe.runtime import closeness
from graphsafe.runtime.journal import Journal, Storage
from graphsafe.runtime.memory import as_bytes, copy_values, storage_address
from graphsafe.runtime.section import intercepted
from graphsafe.runtime.source import Location, user_line
from graphsafe.runtime.structure import Builder, Flattener, take_apart


@dataclass
class _Effects:
    arguments: object
    given: dict[int, tuple[torch.Tensor, torch.Tensor]]  # By index: an argument before and after.
    storages: list[tuple[Storage, torch.Tensor]]
    generators: list[tuple[torch.Generator, torch.Tensor]]
    result: Callable[[list[torch.Tensor]], Any]


class SectionEcho:
    """`record` runs the sections of one run. `repeat` then has the same effects on tensors in another.

    A section that the first did not call is really run, unless the second is only `rehearsing`.
    """

    def __init__(self, journal: Journal, lasting: Collection[int], *, rehearsing: bool = False) -> None:
        self._journal, self._lasting, self._rehearsing = journal, lasting, rehearsing
        self._effects: list[_Effects] = []
        self._repeated = 0
        self.mismatch: tuple[str, Location] | None = None

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        journal, (arguments, tensors) = self._journal, _taken_apart(args, kwargs)
        passing = {at: it for at, it in enumerate(tensors) if storage_address(it) not in self._lasting}
        journal.disregard(it.untyped_storage() for it in passing.values())
        before = {at: it.clone() for at, it in passing.items() if journal.spend(2 * it.nbytes)}
        states = {at: it.get_state() for at, (it, _) in journal.generators.items()}
        on_host = {at: as_bytes(it) for at, (it, _) in journal.saved.items() if it.device.type == "cpu"}
        contents = {at: it.clone() for at, it in on_host.items()}  # NumPy writes these unseen.
        journal.recently_written.clear()
        with intercepted(None), journal.listening():
            result = function(*args, **kwargs)
        journal.save(journal.saved[at][0] for at, it in on_host.items() if not torch.equal(it, contents[at]))
        written = [storage for at, (storage, _) in journal.saved.items() if at in journal.recently_written]
        if journal.spend(sum(storage.nbytes() for storage in written)):
            now = [(it, it.get_state(), states.get(at)) for at, (it, _) in journal.generators.items()]
            self._effects.append(
                _Effects(
                    arguments,
                    {at: (it, tensors[at].clone()) for at, it in before.items()},
                    [(storage, as_bytes(storage).clone()) for storage in written],
                    [(it, state) for it, state, old in now if old is None or not torch.equal(state, old)],
                    _remember(result, tensors),
                )
            )
        return result

    def rewind(self) -> None:
        self._repeated = 0

    def imitate(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Like `repeat`, for a run on other values. Later runs are compared with this one."""
        tensors = _taken_apart(args, kwargs)[1]
        for effects in self._effects[self._repeated :][:1]:
            for at, (before, after) in effects.given.items():
                effects.given[at] = (now := tensors[at].clone()), now if torch.equal(before, after) else after
        return self.repeat(function, args, kwargs)

    def repeat(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        arguments, tensors = _taken_apart(args, kwargs)
        effects = self._effects[self._repeated] if self._repeated < len(self._effects) else None
        self._repeated += 1
        if effects is None or effects.arguments != arguments:
            finding = "only one of the two runs calls this section with these shapes and values", user_line()
            self.mismatch = self.mismatch or finding
            if self._rehearsing:
                raise LookupError(finding[0])
            if effects is None:
                return function(*args, **kwargs)
            return effects.result(tensors)
        with torch.inference_mode():
            for at, (before, _) in effects.given.items():
                if found := closeness.difference(before, tensors[at], same_kernels=not self._rehearsing):
                    self.mismatch = self.mismatch or (f"an argument of this section {found}", user_line())
            for at, (before, after) in effects.given.items():
                if not torch.equal(before, after):
                    copy_values(tensors[at], after)
            for storage, contents in effects.storages:
                self._journal.put_back(storage, contents)
        for generator, state in effects.generators:
            generator.set_state(state)
        return effects.result(tensors)


def _taken_apart(args: Any, kwargs: Any) -> tuple[object, list[torch.Tensor]]:
    """What must be equal in both runs, and the tensors."""
    flattener = Flattener()
    shape = flattener.shape_of(([*args], kwargs))
    return (shape, [it.shape for it in flattener.tensors]), flattener.tensors


def _remember(result: Any, given: list[torch.Tensor]) -> Callable[[list[torch.Tensor]], Any]:
    shape, parts = take_apart(result)
    places = {id(tensor): at for at, tensor in enumerate(given)}
    kept = [places[id(it)] if id(it) in places else it.clone() for it in parts.tensors]
    return lambda now: Builder(
        [now[it] if isinstance(it, int) else it.clone() for it in kept], parts.objects
    ).build(shape)
