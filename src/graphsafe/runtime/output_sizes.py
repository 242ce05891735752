"""Learns how the sizes of a function's outputs follow the lengths of its inputs.

Equal sizes prove nothing: a width of 768 is twelve times a length of 64. So each size is explained by every
rule that fits all the calls seen, and is known for new lengths only where those rules agree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

from graphsafe.runtime.buckets import Lengths

Shapes = tuple[tuple[int, ...], ...]
_MAX_SAMPLES = 64
_MAX_KNOWN = 4096


class OutputSizes:
    def __init__(self, sizes: Sequence[Sequence[int]]) -> None:
        common = [math.gcd(*it) for it in sizes]
        self._divisors = [[k for k in range(2, min(it, 4096) + 1) if it % k == 0] for it in common]
        self._structure: Hashable = None
        self._samples: dict[Lengths, Shapes] = {}
        self._known: dict[Lengths, Shapes | None] = {}

    def add(self, lengths: Lengths, structure: Hashable, shapes: Shapes) -> bool:
        """False if no rule fits. Then this call is the only one that is remembered."""
        if structure == self._structure and self._samples.get(lengths) == shapes:
            return True
        self._known.clear()
        first = next(iter(self._samples.values()), None)
        alike = first is None or (structure == self._structure and [*map(len, first)] == [*map(len, shapes)])
        fits = alike and lengths not in self._samples and len(self._samples) < _MAX_SAMPLES
        self._samples[lengths] = shapes
        if not (fits and all(self._answers(lengths, *place) for place in _places(shapes))):
            fits, self._samples = False, {lengths: shapes}
        self._structure = structure
        return fits

    def at(self, lengths: Lengths) -> Shapes | None:
        if lengths not in self._known:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            self._known[lengths] = self._samples.get(lengths) or self._predict(lengths)
        return self._known[lengths]

    def _predict(self, lengths: Lengths) -> Shapes | None:
        first = next(iter(self._samples.values()), None)
        if first is None or not all(self._has_varied(axis, length) for axis, length in enumerate(lengths)):
            return None
        shapes = [list(shape) for shape in first]
        for output, dim in _places(first):
            size, *others = self._answers(lengths, output, dim)
            if others or size is None:
                return None
            shapes[output][dim] = size
        return tuple(map(tuple, shapes))

    def _has_varied(self, axis: int, length: int) -> bool:
        """Short inputs are where rules break, so nothing is predicted below the shortest seen."""
        seen = {lengths[axis] for lengths in self._samples}
        return length in seen or (len(seen) > 1 and length > min(seen))

    def _answers(self, lengths: Lengths, output: int, dim: int) -> set[int | None]:
        sizes = {at: shapes[output][dim] for at, shapes in self._samples.items()}
        first, size = next(iter(sizes.items()))
        answers: set[int | None] = set()
        if len(set(sizes.values())) == 1:
            sure = all(
                _stays(size, [at[axis] for at in sizes], length) for axis, length in enumerate(lengths)
            )
            answers.add(size if sure else None)
        for axis, length in enumerate(lengths):
            for rule in _rules(first[axis], size, self._divisors[axis]) if first[axis] else ():
                if all(rule(at[axis]) == found for at, found in sizes.items()):
                    answers.add(max(rule(length), 0))
        return answers


def _places(shapes: Shapes) -> Iterator[tuple[int, int]]:
    return ((output, dim) for output, shape in enumerate(shapes) for dim in range(len(shape)))


def _rules(length: int, size: int, divisors: Sequence[int]) -> Iterator[Callable[[int], int]]:
    yield lambda n: n * (size // length)
    yield lambda n: n + size - length
    for k in divisors:
        for rounded in (partial(_down, k), partial(_up, k)):
            yield rounded
            yield partial(lambda rounded, k, n: rounded(n) * k, rounded, k)


def _down(divisor: int, length: int) -> int:
    return length // divisor


def _up(divisor: int, length: int) -> int:
    return -(-length // divisor)


def _stays(size: int, seen: list[int], length: int) -> bool:
    """False if the lengths seen lie so close together that a size which grows slowly might not have moved."""
    low, high = min(seen), max(seen)
    return low <= length <= high or size <= 1 or high >= 2 * low or size * (high - low) >= 2 * high
