"""Loops and drafts in the scheduler, against a simulated device that decides exits and acceptance itself."""

from hypothesis import given, settings
from hypothesis import strategies as st

from graphsafe.cache.allocator import PAGE_TOKENS
from graphsafe.engine.limits import Limits
from graphsafe.engine.loop_scheduler import LoopScheduler
from graphsafe.engine.plans import Looping, Sequence
from graphsafe.engine.scheduler import Scheduler
from graphsafe.engine.speculation import Speculation, Speculator
from graphsafe.kernels.plan import FROM_DEVICE

LOOPS, FENCES = 3, frozenset(range(0, 50, 5))


def following(seen):
    """`seen` is each token so far, with the loops that it went through."""
    return hash(tuple(seen)) % 50


def loops_of(sequence, tokens):
    """For the last of these tokens."""
    if not (looping := sequence.looping):
        return 0
    early = sequence.adaptive and len(tokens) > looping.prompt_length
    return 1 + hash(tuple(tokens)) % looping.most if early else looping.most


def continuation(sequence, tokens, count):
    tokens, seen = list(tokens), [(it, loops_of(sequence, tokens[: at + 1])) for at, it in enumerate(tokens)]
    for _ in range(count):
        tokens.append(following(seen))
        seen.append((tokens[-1], loops_of(sequence, tokens)))
    return tokens


class Device:
    """A page's cell holds a token, its loops so far, and the token that the draft model saw there."""

    def __init__(self, recurrent):
        self.recurrent, self.states = recurrent, {}
        self.table, self.cells, self.lengths, self.history, self.progress = {}, {}, {}, {}, {}

    def cell(self, sequence, position):
        page, offset = self.table[sequence.slot, position // PAGE_TOKENS], position % PAGE_TOKENS
        assert page in sequence.pages
        return self.cells.setdefault(page, {}).setdefault(offset, {})

    def run(self, plan):
        copied = {
            to: {at: dict(it) for at, it in self.cells[source].items()} for source, to in plan.page_copies
        }
        self.cells |= copied
        for source, target in plan.slot_copies:
            self.states[target] = list(self.states[source])
        self.table.update({(slot, index): page for slot, index, page in plan.new_pages})
        for sequence in plan.admitted:
            self.history[sequence.slot], self.progress[sequence.slot] = list(sequence.token_ids), "enter"
        results, exits = [], []
        for stage, rows in plan.passes:
            for row in rows:
                sequence = row.sequence
                first = (row.start if row.start < sequence.given else self.lengths[sequence.slot]) + row.ahead
                ready = row.depth != FROM_DEVICE or self.progress[sequence.slot] == stage
                tokens = getattr(self, stage)(row, range(first, first + row.size)) if ready else []
                if stage in ("finish", "verify") and row.samples:
                    results.append((row, tokens))
                if stage == "loop" and row.exit and self.progress[sequence.slot] == "finish":
                    exits.append((row.exit, self.cell(sequence, first)["loops"]))
        return exits, results

    def look_up(self, row, positions):
        for position in positions[:-1]:
            self.draft(row.sequence, position)

    def draft(self, sequence, position):
        history = self.history[sequence.slot]
        right = continuation(sequence, history[: position + 1], 1)[-1]
        history[position + 1 :] = [right if right % 4 else -1]

    def follow(self, row, positions):
        history = self.history[row.sequence.slot]
        for position in positions:
            self.cell(row.sequence, position)["drafted"] = history[position]
        assert [self.cell(row.sequence, at)["drafted"] for at in range(positions.stop)] == history[
            : positions.stop
        ]

    def propose(self, row, positions):
        if self.has_draft_model:
            self.follow(row, positions)
        if row.samples:
            self.draft(row.sequence, positions[0])

    def enter(self, row, positions):
        for position in positions:
            self.cell(row.sequence, position).update(token=self.history[row.sequence.slot][position], loops=0)
        if row.depth == FROM_DEVICE:
            self.progress[row.sequence.slot] = "loop"

    def loop(self, row, positions):
        sequence, history = row.sequence, self.history[row.sequence.slot]
        for position in positions:
            cell, last = self.cell(sequence, position), loops_of(sequence, history[: position + 1])
            assert row.depth == FROM_DEVICE or cell["loops"] == min(row.depth, last)
            cell["loops"] = min(cell["loops"] + 1, last)
            if position:  # It attends to the token before, at this depth.
                before = self.cell(sequence, position - 1)["loops"]
                assert before >= min(cell["loops"], loops_of(sequence, history[:position]))
        if row.depth == FROM_DEVICE and cell["loops"] == last:
            self.progress[sequence.slot] = "finish"

    def finish(self, row, positions):
        sequence, history, tokens = row.sequence, self.history[row.sequence.slot], []
        if not sequence.looping:
            self.enter(row, positions)
        if self.recurrent and positions[0]:
            assert self.states[sequence.slot] == history[: positions[0]]
        for position in positions if row.tentative else positions[-1:]:
            self.lengths[sequence.slot], self.progress[sequence.slot] = position + 1, "enter"
            cells = [self.cell(sequence, at) for at in range(position + 1)]
            tokens.append(following([(it["token"], it["loops"]) for it in cells]))
            self.states[sequence.slot] = history[: position + 1]
            fenced = self.recurrent and FENCES & {history[positions[0]], tokens[-1]}
            if row.samples and (fenced or history[position + 1 : position + 2] != tokens[-1:]):
                history[position + 1 :] = tokens[-1:]
                break
        return tokens

    verify = finish


def deliver(scheduler, ends, exits, results):
    for left, loops in exits:
        left.loops = loops
    for row, tokens in results:
        if (sequence := row.sequence) not in ends:
            continue
        sequence.take_back((row.size if row.tentative else 1) - len(tokens))
        if row.tentative:
            scheduler._speculator.observe(sequence, row.size - 1, len(tokens) - 1)
        for token in tokens:
            if sequence.looping:
                sequence.looping.exits.append(row.exit.loops if row.exit else sequence.looping.most)
            sequence.token_ids.append(token)
            sequence.unread -= 1
            if len(sequence.token_ids) == ends[sequence]:
                if scheduler._speculator:
                    scheduler._speculator.note_end(sequence)
                scheduler.remove(sequence)
                del ends[sequence]
                break


REQUEST = st.fixed_dictionaries(
    {
        "arrival": st.integers(0, 40),
        "stem": st.integers(0, 40),
        "tail": st.integers(1, 20),
        "new": st.integers(1, 24),
        "early": st.integers(1, 40),
        "adaptive": st.booleans(),
        "most": st.sampled_from([LOOPS, LOOPS, 1]),
    }
)


@settings(max_examples=200)
@given(
    requests=st.lists(REQUEST, min_size=1, max_size=8),
    pages=st.integers(6, 14),
    slots=st.integers(1, 5),
    budget=st.integers(5, 60),
    model=st.sampled_from(["plain", "recurrent", "bare", "with a coda"]),
    method=st.sampled_from([None, "ngram", "draft_model", "self"]),
    cost=st.sampled_from([1.0, 2.8]),
    interrupt=st.integers(0, 200),
)
def test_every_request_finishes_with_its_own_tokens(
    requests, pages, slots, budget, model, method, cost, interrupt
):
    looped, recurrent = model in ("bare", "with a coda"), model == "recurrent"
    method = "ngram" if method == "self" and not looped else method
    limits = Limits(pages, slots, budget, 100, True, recurrent, drafts=3 if method else 0)
    speculator = method and Speculator(
        Speculation(method, 3, (1, 1), int(method == "self"), LOOPS, FENCES, 70, cost, 0, 0, 1, 0), limits
    )
    scheduler = Scheduler(limits, speculator)
    if looped:
        scheduler = LoopScheduler(limits, speculator, loops=24, bare=model == "bare", shared_plane=False)
    device, ends, expected, in_flight = Device(recurrent), {}, {}, ([], [])
    device.has_draft_model = method == "draft_model"
    for step in range(3000):
        for it in (it for it in requests if it["arrival"] == step):
            prompt = [*range(it["stem"]), *[50 + it["tail"] % 2] * it["tail"]]
            looping = Looping(1, it["most"], 0.5 if it["adaptive"] else None, 0, len(prompt))
            sequence = Sequence(
                prompt, len(prompt) + it["new"], it["most"], looping=looping if looped else None
            )
            expected[sequence] = continuation(sequence, prompt, min(it["new"], it["early"]))
            ends[sequence] = len(expected[sequence])
            scheduler.add(sequence)
        if step == interrupt:
            scheduler.plan()
            scheduler.start_over(list(ends))
            in_flight = [], []
        plan = scheduler.plan()
        assert all(sum(row.size for row in rows) <= budget and len(rows) <= slots for _, rows in plan.passes)
        assert sum(row.size for _, rows in plan.passes for row in rows if row.ahead < 0) <= budget
        assert len(plan.verified) <= limits.verified_rows
        assert all(len(it.token_ids) + it.unread <= it.max_length for it in ends)
        due, in_flight = in_flight, device.run(plan)
        deliver(scheduler, ends, *due)
        if step >= 40 and not ends:
            break
    assert [it.token_ids for it in expected] == list(expected.values())
    assert (scheduler.cache.available_pages, scheduler.free_slots) == (pages, slots)
