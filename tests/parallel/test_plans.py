"""The planner and the checker, each against an oracle that lists every byte."""

import dataclasses
import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.plans import ancestors, without_edge

from graphsafe.runtime.memory import Layout
from graphsafe.runtime.parallel.checker import find_flaw
from graphsafe.runtime.parallel.ledger import Ledger
from graphsafe.runtime.parallel.plan import Access, Plan, Task
from graphsafe.runtime.parallel.planner import make_plan
from graphsafe.runtime.parallel.shuffling import legal_order
from graphsafe.runtime.parallel.tasks import _accesses
from graphsafe.runtime.tape import Place

BYTES = torch.arange(96, dtype=torch.uint8)
SHAPES = [(96,), (8, 12), (12, 8), (4, 3, 8), (2, 4, 12)]


def access_to(view, writes, buffer=0):
    place = Place(buffer, Layout.of(view), view.storage_offset(), writes)
    (access,) = _accesses([place], lambda number: 1000 * number)
    return access, {1000 * buffer + it for it in view.contiguous().view(torch.uint8).flatten().tolist()}


@st.composite
def accesses(draw):
    view = BYTES.view(draw(st.sampled_from(SHAPES))).view(draw(st.sampled_from([torch.uint8, torch.int16])))
    for axis, size in enumerate(view.shape):
        start = draw(st.integers(0, size - 1))
        cut = slice(start, draw(st.integers(start + 1, size)), draw(st.sampled_from([1, 1, 2, 3])))
        view = view[(*[slice(None)] * axis, draw(st.sampled_from([slice(None), cut, cut])))]
    view = view.permute(draw(st.permutations(range(view.ndim))))
    return access_to(view.expand(2, *view.shape), draw(st.booleans()), draw(st.integers(0, 3)))


@st.composite
def programs(draw):
    """Tasks, and for each the bytes that it reads, writes, and reads early."""
    tasks, touched = [], []
    for _ in range(draw(st.integers(2, 14))):
        own = draw(st.lists(accesses(), min_size=1, max_size=3))
        early = [it for it in own if not it[0].writes][: draw(st.integers(0, 1))]
        barrier = "unknown" * (draw(st.integers(0, 11)) == 5)
        tasks.append(
            Task(tuple(it for it, _ in own), barrier, draw(st.booleans()), tuple(it for it, _ in early))
        )
        kinds = ([it for it in own if it[0].writes == writes] for writes in (False, True))
        touched.append([set().union(*(found for _, found in kind)) for kind in (*kinds, early)])
    return tasks, touched


def races(tasks, touched, plan):
    before, found = ancestors(plan), []
    for first, second in itertools.combinations(range(len(tasks)), 2):
        (reads, writes, _), (then_reads, then_writes, early) = touched[first], touched[second]
        conflict = writes & (then_reads | then_writes) or reads & then_writes
        head = second
        while head in plan.dependent:
            head = plan.after[head][0]
        if (conflict or tasks[first].barrier or tasks[second].barrier) and first not in before[second]:
            found.append((first, second))
        if early and (writes & early or tasks[first].barrier) and first not in before[head]:
            found.append((first, second))
    return found


def block(start, writes=False):
    return Access.of_block(start, 1, writes=writes)


@settings(max_examples=150)
@given(programs(), st.integers(1, 5))
def test_plans_have_no_race_and_the_checker_accepts_them(program, streams):
    plan = make_plan(program[0], streams)
    assert (races(*program, plan), find_flaw(program[0], plan, streams)) == ([], None)
    assert plan.streams <= streams


@settings(max_examples=100)
@given(programs(), st.integers(2, 5))
def test_the_checker_catches_every_removed_edge(program, streams):
    """Strided accesses may get a spare edge. With their gaps filled, every edge is needed."""
    tasks = program[0]
    filled = [
        it._replace(accesses=tuple(own._replace(run=own.end - own.start, repeats=()) for own in it.accesses))
        for it in tasks
    ]
    for given_tasks in (tasks, filled):
        plan = make_plan(given_tasks, streams)
        for task, after in enumerate((*plan.after, plan.joined)):
            for spoilt in (without_edge(plan, task, earlier) for earlier in after):
                harmless = given_tasks is tasks and not races(*program, spoilt)
                assert find_flaw(given_tasks, spoilt, streams) or harmless


@settings(max_examples=200)
@given(programs(), st.randoms(use_true_random=True))
def test_the_checker_accepts_no_plan_with_a_race_whoever_made_it(program, chance):
    tasks, count = program[0], len(program[0])
    good = make_plan(tasks, count)
    after = [{*(it for it in own if chance.random() < 0.9)} for own in good.after]
    alone = [
        it for it in range(count) if [good.stream[earlier] for earlier in after[it]] == [good.stream[it]]
    ]
    dependent = frozenset(it for it in alone if tasks[it].may_be_dependent and not tasks[it].barrier)
    joined = tuple(it for it in range(count) if not any(it in own for own in after))
    plan = Plan(good.stream, tuple(map(tuple, after)), joined, dependent)
    if races(*program, plan):
        assert find_flaw(tasks, plan, count).reason in (
            "two tasks race for the same memory",
            "work overlaps a barrier",
        )


@pytest.mark.parametrize(
    ("first", "second", "streams"),
    [
        (block(0, True), block(0), 1),
        (block(0), block(0, True), 1),
        (block(0, True), block(0, True), 1),
        (block(0), block(0), 2),
        (block(0, True), block(1, True), 2),
        *(
            (
                access_to(BYTES.view(4, 3, 8)[one], True)[0],
                access_to(BYTES.view(4, 3, 8)[other], True)[0],
                count,
            )
            for one, other, count in [
                ((..., slice(4)), (..., slice(4, 8)), 2),
                ((..., slice(5)), (..., slice(4, 8)), 1),
                ((slice(None), 0), (slice(None), slice(1, 3)), 2),
                ((..., slice(0, 8, 2)), (..., slice(1, 8, 2)), 2),
            ]
        ),
    ],
)
def test_two_tasks_overlap_exactly_if_they_have_no_conflict(first, second, streams):
    tasks = [Task((first,)), Task((second,))]
    assert make_plan(tasks, 4).streams == streams
    assert (find_flaw(tasks, Plan((0, 1), ((), ()), (0, 1)), 4) is None) == (streams == 2)


def test_a_fork_that_is_not_joined_is_rejected():
    tasks = [Task((block(0, True),)), Task((block(1, True),))]
    assert find_flaw(tasks, Plan((0, 1), ((), ()), (0,)), 2) == ("a fork is never joined", (1,))


def test_the_first_launch_after_a_fork_or_a_join_is_ordinary():
    def step(writes, *reads):
        return Task((block(writes, True), *map(block, reads)), may_be_dependent=True)

    tasks = [step(0), step(1, 0), step(2, 1), step(3, 2), step(4, 1), step(5, 4), step(6, 3, 5), step(7, 6)]
    plan = make_plan(tasks, 2)
    assert (plan.stream, plan.dependent) == ((0, 0, 0, 0, 1, 1, 1, 1), {1, 2, 3, 5, 7})
    for task in (4, 6):
        flaw = find_flaw(tasks, dataclasses.replace(plan, dependent=plan.dependent | {task}), 2)
        assert flaw.reason == "the first launch after a fork or a join is dependent"


def test_an_early_read_waits_for_its_writer_however_far_up_the_chain():
    chain = [Task((block(it, True), block(it - 1)), may_be_dependent=True) for it in range(1, 4)]
    tasks = [*chain, Task((block(4, True), block(3)), may_be_dependent=True, early_reads=(block(1),))]
    plan = make_plan(tasks, 2)
    assert plan.dependent == {1, 2}
    assert find_flaw(tasks, dataclasses.replace(plan, dependent=frozenset({1, 2, 3})), 2).tasks == (0, 3)
    assert find_flaw(tasks, dataclasses.replace(plan, dependent=frozenset({2, 3})), 2) is None


def test_a_plan_cannot_be_changed():
    plan = make_plan([Task((block(it, True),)) for it in range(3)], 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.after = ()
    assert {plan: "every part can be hashed"}[plan]


@pytest.mark.parametrize(
    "touch",
    [
        lambda at, count: [Access.of_block(at, 1), Access.of_block(0, at + 1, writes=False)],
        lambda at, count: [Access(at, at + 7 * count + 1, 1, ((8, count),), True)],
        lambda at, count: [Access.of_block(0, count, writes=False) if at < count / 2 else block(at, True)],
    ],
    ids=["growing prefix", "columns", "many readers, then many writers"],
)
def test_the_planner_looks_at_a_bounded_number_of_accesses_for_each_task(touch, monkeypatch):
    found, conflicts = [], Ledger.conflicts
    monkeypatch.setattr(Ledger, "conflicts", lambda *args: found.append(conflicts(*args)) or found[-1])
    tasks = [Task(tuple(touch(at, 1500))) for at in range(1500)]
    assert find_flaw(tasks, make_plan(tasks, 4), 4) is None
    assert sum(map(len, found)) < 70 * len(tasks)


def test_the_tape_takes_every_legal_order_and_no_other():
    plan, chance = Plan((0, 0, 1, 1, 0), ((), (0,), (0,), (2,), (1, 3)), (4,)), random.Random(0)
    orders = {tuple(legal_order(plan, chance)) for _ in range(100)}
    assert orders == {(0, 1, 2, 3, 4), (0, 2, 1, 3, 4), (0, 2, 3, 1, 4)}
