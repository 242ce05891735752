"""The scheduler and the allocator, against a simulated device."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphsafe.cache.allocator import PAGE_TOKENS, Allocator
from graphsafe.engine.buckets import every_shape, pad
from graphsafe.engine.limits import Limits
from graphsafe.engine.plans import Sequence
from graphsafe.engine.scheduler import Scheduler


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
    """Each token depends on all that is read back through the page table or the slot, so any mix-up shows."""

    def __init__(self, recurrent):
        self.recurrent, self.table, self.pages, self.states, self.last = recurrent, {}, {}, {}, {}
        self.held, self.computed = {}, 0

    def run(self, plan):
        for source, target in plan.slot_copies:
            self.states[target] = list(self.states[source])
        self.pages |= {target: dict(self.pages[source]) for source, target in plan.page_copies}
        self.table.update({(slot, index): page for slot, index, page in plan.new_pages})
        results = []
        for sequence, start, size, samples, *_ in plan.rows:
            slot, tokens = sequence.slot, sequence.token_ids[start : start + size]
            self.computed += len(tokens)
            tokens = [(sequence.variant, it) for it in tokens or [self.last[slot]]]
            cells = [
                (self.pages.setdefault(self.table[slot, at // PAGE_TOKENS], {}), at % PAGE_TOKENS)
                for at in range(start + size)
            ]
            for (page, offset), token in zip(cells[start:], tokens, strict=True):
                page[offset] = token
            seen = [page[offset] for page, offset in cells]
            if self.recurrent:
                self.states[slot] = (self.states[slot] if start else []) + tokens
                assert self.states[slot] == seen
            if samples and sequence.guided:
                self.held[sequence] = following(seen)
            elif samples:
                self.last[slot] = following(seen)
                results.append((sequence, self.last[slot]))
        return results

    def sample_held(self):
        results, self.held = [(it, token) for it, token in self.held.items() if it.held], {}
        for sequence, token in results:
            sequence.held, self.last[sequence.slot] = False, token
        return results


def simulate(scheduler, device, arrivals, *, interrupt=-1, mask_steps=1):
    """`arrivals` has a step, a sequence, and the length at which it ends or is cancelled."""
    prompts = {sequence: list(sequence.token_ids) for _, sequence, _ in arrivals}
    ends, unfinished, in_flight = {sequence: end for _, sequence, end in arrivals}, [], []
    for step in range(5000):
        for arrival, sequence, _ in arrivals:
            if arrival == step:
                unfinished.append(sequence)
                scheduler.add(sequence)
        if step == interrupt:
            scheduler.plan()
            scheduler.start_over(list(unfinished))
            in_flight = []
        oldest = next(iter(scheduler.running), unfinished and unfinished[0])
        can_advance = oldest and not oldest.unread
        plan = scheduler.plan()
        assert plan.tokens == sum(row.size for row in plan.rows) <= scheduler._step_tokens
        assert all(row.size for row in plan.rows)
        assert all(row.start for row in plan.rows) or plan.kind != "decode"
        assert not can_advance or plan.rows[0].sequence is oldest
        assert all(bool(sequence.pages) == bool(sequence.slot) for sequence in unfinished)
        held = {page for sequence in unfinished for page in sequence.pages}
        assert scheduler.cache.available_pages == scheduler.cache.pages.capacity - len(held)
        ready, in_flight = in_flight, device.run(plan)
        for sequence, token in ready:
            if sequence in unfinished:
                sequence.token_ids.append(token)
                sequence.unread -= 1
                if len(sequence.token_ids) == ends[sequence]:
                    scheduler.remove(sequence)
                    unfinished.remove(sequence)
        if step % mask_steps == 0:
            in_flight += device.sample_held()
        if step > max(arrival for arrival, *_ in arrivals) and not unfinished:
            break
    for sequence, expected in prompts.items():
        while len(expected) < ends[sequence]:
            expected.append(following([(sequence.variant, it) for it in expected]))
        assert sequence.token_ids == expected


REQUESTS = st.lists(
    st.fixed_dictionaries(
        {
            "arrival": st.integers(0, 30),
            "stem": st.integers(0, 60),  # It begins as all others do, and then as some others do.
            "tail": st.tuples(st.integers(1, 2), st.integers(1, 30)),
            "new": st.integers(1, 24),
            "early": st.integers(1, 40),
            "marked": st.booleans(),
            "guided": st.booleans(),
            "variant": st.sampled_from([0, 0, 0, 1]),
        }
    ),
    min_size=1,
    max_size=12,
)


@settings(max_examples=300)
@given(
    requests=REQUESTS,
    pages=st.integers(8, 24),
    slots=st.integers(1, 6),
    recurrent=st.booleans(),
    shares=st.sampled_from([True, True, True, False]),
    budget=st.integers(5, 100),
    interrupt=st.integers(0, 150),
    mask_steps=st.integers(1, 3),
)
def test_every_request_finishes_with_its_own_tokens(
    requests, pages, slots, recurrent, shares, budget, interrupt, mask_steps
):
    scheduler, arrivals = Scheduler(Limits(pages, slots, budget, 200, shares, recurrent)), []
    for it in requests:
        prompt = [*range(it["stem"]), *[-it["tail"][0]] * it["tail"][1]]
        marks = (it["stem"],) * it["marked"]
        sequence = Sequence(prompt, len(prompt) + it["new"], it["variant"], marks, it["guided"])
        arrivals.append((it["arrival"], sequence, len(prompt) + min(it["new"], it["early"])))
    simulate(scheduler, Device(recurrent), arrivals, interrupt=interrupt, mask_steps=mask_steps)
    assert (scheduler.cache.available_pages, scheduler.free_slots) == (pages, slots)
    scheduler.cache.forget()
    assert (scheduler.cache.pages.free, scheduler.cache.slots.free) == (pages, scheduler.cache.slots.capacity)


@settings(max_examples=60)
@given(
    stem=st.integers(17, 300),
    tails=st.lists(st.integers(0, 40), min_size=2, max_size=16),
    slots=st.integers(1, 20),
    budget=st.integers(20, 400),
    recurrent=st.booleans(),
)
def test_sequences_that_start_together_compute_what_they_share_once(stem, tails, slots, budget, recurrent):
    scheduler, device = Scheduler(Limits(200, slots, budget, 400, True, recurrent)), Device(recurrent)
    prompts = [[*range(stem), *[-index] * tail] for index, tail in enumerate(tails, 1)]
    simulate(scheduler, device, [(0, Sequence(it, len(it) + 3), len(it) + 3) for it in prompts])
    assert device.computed <= stem + sum(tails) + (PAGE_TOKENS + 3) * len(tails)


def test_one_that_waits_for_a_prefix_does_not_hold_up_the_line():
    scheduler = Scheduler(Limits(200, 16, 400, 400, True))
    for group in range(4):
        for _ in range(4):
            scheduler.add(Sequence([group] * 50, 51))
    assert [[row.size for row in scheduler.plan().rows] for _ in range(2)] == [[50] * 4, [1] * 12]


@given(st.data(), st.integers(1, 3000), st.booleans())
def test_every_step_has_a_bucket_within_the_limits(data, max_tokens, decode):
    max_rows = data.draw(st.integers(1, max_tokens))
    rows = data.draw(st.integers(1, max_rows))
    tokens = rows if decode else data.draw(st.integers(rows, max_tokens))
    kind, limits = "decode" if decode else "mixed", Limits(1, max_rows, max_tokens, 2)
    shape = pad(kind, tokens, rows, limits)
    assert rows <= shape.rows <= max_rows
    assert tokens <= shape.tokens <= min(max_tokens, max(16, 2 * tokens))
    assert shape in every_shape(limits, kind)
