"""The scheduler and the allocator, against a simulated device."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphsafe.cache.allocator import PAGE_TOKENS, Allocator
from graphsafe.engine.buckets import StepShape, pad
from graphsafe.engine.scheduler import Scheduler, Sequence


@given(st.lists(st.integers(-4, 4), max_size=40))
def test_the_allocator_never_gives_a_number_two_owners(changes):
    allocator, held = Allocator(10), []
    for change in changes:
        if change > allocator.free:
            with pytest.raises(LookupError):
                allocator.take(change)
        elif change >= 0:
            held += allocator.take(change)
        else:
            allocator.give_back(held[:-change])
            del held[:-change]
        assert len(set(held)) == len(held) == 10 - allocator.free
        assert set(held) <= set(range(1, 11))


def test_a_double_free_is_an_error():
    allocator = Allocator(2)
    numbers = allocator.take(1)
    allocator.give_back(numbers)
    with pytest.raises(KeyError):
        allocator.give_back(numbers)


def following(tokens):
    return hash(tuple(tokens)) % 1000


class Device:
    """Each token depends on all that is read back through the page table, so any mix-up shows."""

    def __init__(self):
        self.table, self.cells, self.last = {}, {}, {}

    def run(self, plan):
        self.table.update({(slot, index): page for slot, index, page in plan.new_pages})
        results = []
        for sequence, start, size, samples in plan.rows:
            slot = sequence.slot
            cells = [(self.table[slot, at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(start + size)]
            tokens = sequence.token_ids[start : start + size] or [self.last[slot]]
            self.cells.update(zip(cells[start:], tokens, strict=True))
            if samples:
                self.last[slot] = following([self.cells[cell] for cell in cells])
                results.append((sequence, self.last[slot]))
        return results


# Arrival step, prompt length, new tokens, and how many of them come before an early end.
REQUESTS = st.lists(st.tuples(*(st.integers(1, most) for most in (20, 40, 24, 40))), min_size=1, max_size=8)


@settings(max_examples=150)
@given(
    requests=REQUESTS,
    pages=st.integers(4, 9),
    slots=st.integers(1, 5),
    budget=st.integers(5, 50),
    interrupt=st.integers(0, 80),
)
def test_every_request_finishes_with_its_own_tokens(requests, pages, slots, budget, interrupt):
    scheduler, device = Scheduler(pages, slots, budget), Device()
    ends, unfinished, in_flight = {}, [], []
    for step in range(2000):
        for number, (arrival, prompt, new, early) in enumerate(requests):
            if arrival == step:
                sequence = Sequence([number] * prompt, prompt + new)
                ends[sequence] = prompt, prompt + min(new, early)
                unfinished.append(sequence)
                scheduler.add(sequence)
        if step == interrupt:
            scheduler.plan()
            scheduler.start_over(list(unfinished))
            in_flight = []
        oldest_can_advance = unfinished and not unfinished[0].unread
        plan = scheduler.plan()
        assert plan.tokens == sum(row.size for row in plan.rows) <= budget
        fresh = [row for row in plan.rows if row.sequence in plan.admitted]
        assert all(row.start == 0 for row in fresh)
        assert not fresh or plan.kind != "decode"
        assert not oldest_can_advance or plan.rows[0].sequence is unfinished[0]
        assert all(bool(sequence.pages) == bool(sequence.slot) for sequence in unfinished)
        ready, in_flight = in_flight, device.run(plan)
        for sequence, token in ready:
            if sequence in unfinished:
                sequence.token_ids.append(token)
                sequence.unread -= 1
                if len(sequence.token_ids) == ends[sequence][1]:
                    scheduler.remove(sequence)
                    unfinished.remove(sequence)
        if step > 20 and not unfinished:
            break
    for sequence, (prompt, end) in ends.items():
        expected = sequence.token_ids[:prompt]
        while len(expected) < end:
            expected.append(following(expected))
        assert sequence.token_ids == expected
    assert (scheduler.pages.free, scheduler.slots.free) == (pages, slots)


@given(st.data(), st.integers(1, 3000), st.booleans())
def test_every_step_has_a_bucket_within_the_limits(data, max_tokens, decode):
    max_rows = data.draw(st.integers(1, max_tokens))
    rows = data.draw(st.integers(1, max_rows))
    tokens = rows if decode else data.draw(st.integers(rows, max_tokens))
    shape = pad(StepShape(decode, tokens, rows), max_tokens, max_rows)
    assert rows <= shape.rows <= max_rows
    assert tokens <= shape.tokens <= min(max_tokens, max(16, 2 * tokens))
