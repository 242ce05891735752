"""The lengths at which one graph's padding is known to be right, and the sizes of its outputs at each."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol

import torch

from graphsafe.runtime import private

Lengths = tuple[int, ...]  # One for each bucket; 0 where no argument has that dimension.
Shapes = Sequence[Sequence[int]]
_MAX_LENGTHS = 1 << 16


class Rule(Protocol):
    @property
    def period(self) -> int: ...
    def at(self, lengths: Lengths) -> Shapes | None: ...


class OutputSizes:
    def __init__(self) -> None:
        self.probed = False  # Its padding was checked on made-up inputs too.
        self.returns_arguments = False  # Or views of them.
        self._blank: list[torch.Tensor] = []  # State that was all zeros, and so may have hidden a leak.
        self._versions: list[int] = []
        self._checked: dict[Lengths, Shapes] = {}
        self._rules: list[tuple[Rule, set[Hashable]]] = []  # Each with the kinds of length that were checked.

    def at(self, lengths: Lengths, sizes: Lengths) -> Shapes | None:
        """None if a call of these lengths must be checked first."""
        if self._blank and private.versions(self._blank) != self._versions:
            self.probed, self._blank, self._checked, self._rules = False, [], {}, []
        if (shapes := self._checked.get(lengths)) is not None:
            return shapes
        for rule, kinds in self._rules:
            if kinds.issuperset(_kinds(rule, lengths, sizes)) and (shapes := rule.at(lengths)) is not None:
                return shapes
        return None

    def add(self, lengths: Lengths, sizes: Lengths, shapes: Shapes) -> None:
        """A real call of these lengths returned these shapes, and the padded call agreed with it."""
        if len(self._checked) >= _MAX_LENGTHS:
            self._checked.clear()
        self._checked[lengths] = shapes
        self._rules = [it for it in self._rules if _vouch(*it, lengths, sizes, shapes)]

    def note_probed(self, state: Sequence[torch.Tensor]) -> None:
        """Given the tensors that it reads and does not write."""
        weights = (it for it in state if it.is_floating_point() and it.itemsize > 1 and not it.is_inference())
        self._blank = [it for it in weights if not it.any()]
        self.probed, self._versions = True, private.versions(self._blank)

    def has_rule_for(self, lengths: Lengths) -> bool:
        return any(rule.at(lengths) is not None for rule, _ in self._rules)

    def adopt(self, rule: Rule, sizes: Lengths) -> None:
        """Unless a real call has contradicted it."""
        kinds: set[Hashable] = set()
        if all(_vouch(rule, kinds, lengths, sizes, shapes) for lengths, shapes in self._checked.items()):
            self._rules.append((rule, kinds))


def _kinds(rule: Rule, lengths: Lengths, sizes: Lengths) -> Iterator[Hashable]:
    """Whether padding leaks can depend on its amount, and on where the last window of a stride ends."""
    for axis, (length, size) in enumerate(zip(lengths, sizes, strict=True)):
        yield axis, "padding", (size - length).bit_length()
        if length < size:
            yield axis, "remainder", length % rule.period


def _vouch(rule: Rule, kinds: set[Hashable], lengths: Lengths, sizes: Lengths, shapes: Shapes) -> bool:
    derived = rule.at(lengths)
    if derived is not None:
        kinds.update(_kinds(rule, lengths, sizes))
    return derived is None or [*map(list, derived)] == [*map(list, shapes)]
