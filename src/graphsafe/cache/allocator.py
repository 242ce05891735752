"""Hands out pages and slots. Number 0 of each is never handed out: padding points at it."""

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Allocator:
    """The numbers from 1 to `capacity`. The last returned goes out first, so untouched memory stays so."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._untouched = iter(range(1, capacity + 1))
        self._returned: list[int] = []
        self._taken: set[int] = set()

    @property
    def free(self) -> int:
        return self.capacity - len(self._taken)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise LookupError(f"{count} were asked for, and {self.free} are free")
        numbers = [self._returned.pop() if self._returned else next(self._untouched) for _ in range(count)]
        self._taken.update(numbers)
        return numbers

    def give_back(self, numbers: list[int]) -> None:
        for number in reversed(numbers):
            self._taken.remove(number)  # Raises on a double free, which would hand one page to two owners.
            self._returned.append(number)
