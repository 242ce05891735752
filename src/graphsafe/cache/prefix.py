"""Owns the pages and slots, and remembers which token sequences the unused ones still hold.

Full pages form a tree, and are shared. A checkpoint is a place to resume from within a page: it names the
page to copy and, for a recurrent model, a slot with the state. A sequence only appends to its pages, so a
checkpoint may name one that its owner is still filling.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from graphsafe.cache.allocator import PAGE_TOKENS, Allocator

_MOST_IDLE_PAGES = 1 << 17  # Bounds the host's memory where pages cost the device none.


@dataclass(eq=False, slots=True)
class _Entry:
    """A full page, or a checkpoint if it has fewer tokens."""

    home: dict[tuple[int, ...], _Entry]
    tokens: tuple[int, ...]
    page: int = 0
    slot: int = 0
    cost: int = 0  # The tokens that it saves, over the checkpoint before it.
    worth: int = 0
    next_pages: dict[tuple[int, ...], _Entry] = field(default_factory=dict)
    checkpoints: dict[tuple[int, ...], _Entry] = field(default_factory=dict)


class Match(NamedTuple):
    length: int  # The tokens that need not be computed.
    shared: list[int]  # Their full pages.
    page: int = 0  # What to copy for the rest of them, if there is a rest.
    slot: int = 0
    seen: int = 0  # How far full pages match. A recurrent model may lack the state to use them.


class PrefixCache:
    def __init__(self, pages: int, slots: int, *, recurrent: bool) -> None:
        self.pages, self.slots = Allocator(pages), Allocator(slots)
        self.recurrent = recurrent
        self._inflation = 0  # The worth of the last checkpoint to be evicted.
        self._roots: dict[Hashable, _Entry] = {}
        self._users: Counter[int] = Counter()  # By page: the running sequences that hold it.
        self._entries: dict[int, list[_Entry]] = {}  # By page.
        self.drafted_pages: set[int] = set()  # Those that hold a draft model's keys and values too.
        # What may be evicted, the longest unused first.
        self.idle_pages: OrderedDict[int, None] = OrderedDict()
        self.idle_slots: OrderedDict[int, _Entry] = OrderedDict()

    @property
    def available_pages(self) -> int:
        return self.pages.free + len(self.idle_pages)

    @property
    def available_slots(self) -> int:
        return self.slots.free + len(self.idle_slots)

    def find(self, variant: Hashable, tokens: Sequence[int], limit: int) -> Match:
        """The longest reusable start of `tokens[:limit]`. Variants share nothing with each other."""
        if variant not in self._roots:
            return Match(0, [])
        path = [self._roots[variant]]
        for start in range(0, limit - PAGE_TOKENS + 1, PAGE_TOKENS):
            if (entry := path[-1].next_pages.get(tuple(tokens[start : start + PAGE_TOKENS]))) is None:
                break
            path.append(entry)
        full, found = _nearest_checkpoint(path, tokens, limit, reach=len(path) if self.recurrent else 1)
        shared, seen = [entry.page for entry in path[1 : full + 1]], (len(path) - 1) * PAGE_TOKENS
        if found is None:
            return Match(full * PAGE_TOKENS, shared, seen=seen)
        return Match(full * PAGE_TOKENS + len(found.tokens), shared, found.page, found.slot, seen)

    def cost(self, match: Match, pages: int) -> int:
        """How many of the available pages it takes to hold `pages`, starting with the match."""
        return pages - sum(page not in self.idle_pages for page in match.shared)

    def hold(self, match: Match) -> None:
        """Pins its full pages. What is to be copied only moves to the back of the line for eviction."""
        self._users.update(match.shared)
        for page in match.shared:
            self.idle_pages.pop(page, None)
        if match.page in self.idle_pages:
            self.idle_pages.move_to_end(match.page)
        if match.slot:
            self._refresh(self.idle_slots[match.slot])

    def take_pages(self, count: int) -> list[int]:
        for page in list(islice(self.idle_pages, max(0, count - self.pages.free))):
            self._evict(page)
        pages = sorted(self.pages.take(count))  # A CPU reads a run of neighbours without copying it.
        self._users.update(pages)
        self.drafted_pages.difference_update(pages)
        return pages

    def take_slot(self) -> int:
        """Evicts by GreedyDual among the older half, so that a search's root outlives its leaves."""
        if not self.slots.free and self.idle_slots:
            older = islice(self.idle_slots.values(), len(self.idle_slots) // 2 + 1)
            victim = min(older, key=attrgetter("worth"))
            self._inflation = max(self._inflation, victim.worth)
            self._drop(victim)
        return self.slots.take(1)[0]

    def release_pages(self, pages: list[int]) -> None:
        unwanted = []
        for page in reversed(pages):  # So that a sequence is evicted from its end.
            if (others := self._users.pop(page) - 1) > 0:
                self._users[page] = others
            elif page in self._entries:
                self.idle_pages[page] = None
            else:
                unwanted.append(page)
        self.pages.give_back(unwanted[::-1])
        while len(self.idle_pages) > _MOST_IDLE_PAGES:
            self._evict(next(iter(self.idle_pages)))

    def record(
        self,
        variant: Hashable,
        tokens: Sequence[int],
        pages: list[int],
        length: int,
        checkpoints: Mapping[int, int],
    ) -> None:
        """The caller holds `pages`, with `length` tokens in them. It gives up each checkpoint's slot."""
        if len(self._roots) > 2 * (len(self._entries) + len(self.idle_slots) + 1):  # A seed can be a variant.
            self._roots = {key: it for key, it in self._roots.items() if it.next_pages or it.checkpoints}
        path = [self._roots.setdefault(variant, _Entry({}, ()))]
        for index, page in enumerate(pages[: length // PAGE_TOKENS]):
            named = self._entries.get(page)
            if named and named[-1].home is path[-1].next_pages:  # Recorded already, as a long prefix is.
                path.append(named[-1])
            else:
                start = index * PAGE_TOKENS
                path.append(self._place(path[-1].next_pages, tokens[start : start + PAGE_TOKENS], page))
        for position, slot in checkpoints.items():
            index, rest = divmod(position, PAGE_TOKENS)
            if rest or slot:
                page = pages[index] if rest else 0
                entry = self._place(path[index].checkpoints, tokens[position - rest : position], page)
                self._set_slot(entry, slot)
                if slot:
                    full, before = _nearest_checkpoint(
                        path[: index + 1], tokens, position - 1, reach=index + 1
                    )
                    entry.cost = position - full * PAGE_TOKENS - len(before.tokens if before else ())
                    self._refresh(entry)

    def discard(self, variant: Hashable, tokens: Sequence[int], start: int) -> set[int]:
        """Drop what is remembered of these tokens past the first `start`, and return its pages."""
        entry, doomed = self._roots.get(variant), list[_Entry]()
        for at in range(0, len(tokens) + 1, PAGE_TOKENS):
            if entry is None:
                break
            ends = range(max(at, start + 1), min(at + PAGE_TOKENS, len(tokens) + 1))
            doomed += filter(None, (entry.checkpoints.get(tuple(tokens[at:end])) for end in ends))
            entry = entry.next_pages.get(tuple(tokens[at : at + PAGE_TOKENS]))
            doomed += [entry] if entry and at + PAGE_TOKENS > start else []
        pages = {it.page for it in doomed}
        for entry in reversed(doomed):
            self._drop(entry)
        return pages

    def forget(self) -> None:
        """Drop all that is remembered. Running sequences keep what they hold."""
        for root in self._roots.values():
            for entry in [*root.next_pages.values(), *root.checkpoints.values()]:
                self._drop(entry)

    def _place(self, home: dict[tuple[int, ...], _Entry], tokens: Sequence[int], page: int) -> _Entry:
        """A newer copy replaces an older one, so that a path's pages are in use, and age, together."""
        key = tuple(tokens)
        if (entry := home.get(key)) is None:
            entry = home[key] = _Entry(home, key)
        self._set_page(entry, page)
        return entry

    def _refresh(self, checkpoint: _Entry) -> None:
        checkpoint.worth = self._inflation + checkpoint.cost
        self.idle_slots.move_to_end(checkpoint.slot)

    def _evict(self, page: int) -> None:
        while page in self._entries:  # It may have gone already, with a page before it.
            self._drop(self._entries[page][-1])

    def _drop(self, first: _Entry) -> None:
        doomed = [first]
        while doomed:
            entry = doomed.pop()
            if entry.next_pages or entry.checkpoints:
                doomed += [*entry.next_pages.values(), *entry.checkpoints.values()]
            del entry.home[entry.tokens]
            self._set_page(entry, 0)
            self._set_slot(entry, 0)

    def _set_page(self, entry: _Entry, page: int) -> None:
        old, entry.page = entry.page, page
        if old == page:
            return
        if page:
            self._entries.setdefault(page, []).append(entry)
        if old:
            self._entries[old].remove(entry)
            if not self._entries[old]:
                del self._entries[old]
                if old in self.idle_pages:
                    del self.idle_pages[old]
                    self.pages.give_back([old])

    def _set_slot(self, entry: _Entry, slot: int) -> None:
        if entry.slot:
            del self.idle_slots[entry.slot]
            self.slots.give_back([entry.slot])
        entry.slot = slot
        if slot:
            self.idle_slots[slot] = entry


def _nearest_checkpoint(
    path: list[_Entry], tokens: Sequence[int], limit: int, *, reach: int
) -> tuple[int, _Entry | None]:
    """The full pages before the last one within `limit`, and it. It looks back `reach` entries."""
    for full in range(len(path) - 1, len(path) - 1 - reach, -1):
        if checkpoints := path[full].checkpoints:
            start = full * PAGE_TOKENS
            for end in range(min(limit, start + PAGE_TOKENS - 1), start - 1, -1):
                if found := checkpoints.get(tuple(tokens[start:end])):
                    return full, found
    return len(path) - reach, None
