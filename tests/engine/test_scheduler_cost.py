"""Ten times the requests may cost the scheduler twelve times the work, which is counted in lines."""

import sys
from dataclasses import replace

import pytest

from graphsafe.bench.scheduling import requests, steps
from graphsafe.engine.limits import Limits
from graphsafe.engine.loop_scheduler import LoopScheduler
from graphsafe.engine.plans import Looping, Sequence
from graphsafe.engine.scheduler import Scheduler

NARROW = Limits(pages=32, slots=4, step_tokens=128, max_length=256, shares=True)
WIDE = Limits(pages=4096, slots=256, step_tokens=2048, max_length=256, shares=True)  # All run at once.


class Visible(Sequence):
    """A scan in C, such as `list(waiting)` or `in` on a list, now takes a line for each element."""

    def __hash__(self):
        return id(self)

    def __eq__(self, other):
        return self is other


def work(count, limits, length, shared, *, new_tokens=4, cancels=False):
    sequences = [Visible(it.token_ids, it.max_length) for it in requests(count, length, shared, new_tokens)]
    scheduler, lines = Scheduler(limits), 0
    if limits.looped:
        scheduler = LoopScheduler(limits, None, loops=2, bare=True, shared_plane=False)
        for sequence in sequences:
            sequence.looping = Looping(1, 2, None, 0, length)
    doomed = sequences[::2] if cancels else []

    def count_line(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count_line

    previous = sys.gettrace()
    sys.settrace(count_line)
    try:
        for _ in steps(scheduler, sequences):
            # One from the end of the line, and one that runs.
            for sequence in [*doomed[-1:], *list(scheduler.running)[: len(doomed) % 4 == 1]]:
                scheduler.remove(sequence)
            del doomed[-1:]
    finally:
        sys.settrace(previous)
    assert scheduler.cache.available_pages == limits.pages
    return lines, scheduler


@pytest.mark.parametrize(
    ("count", "limits", "length", "shared", "options"),
    [
        pytest.param(48, NARROW, 48, 0, {}, id="distinct"),
        pytest.param(48, NARROW, 48, 40, {}, id="shared"),
        pytest.param(48, NARROW, 48, 40, {"cancels": True}, id="cancelled"),
        pytest.param(32, replace(NARROW, pages=8), 30, 0, {"new_tokens": 8}, id="preempted"),
        pytest.param(80, replace(NARROW, recurrent=True), 48, 40, {}, id="recurrent"),
        pytest.param(32, replace(NARROW, looped=True), 48, 40, {}, id="looped"),
        pytest.param(24, WIDE, 8, 0, {}, id="tiny prompts in one step"),
        pytest.param(11, WIDE, 18, 0, {}, id="short prompts in one step"),
        pytest.param(24, WIDE, 48, 40, {}, id="shared in one step"),
    ],
)
def test_the_work_grows_no_faster_than_the_requests(count, limits, length, shared, options):
    (few, _), (many, scheduler) = (work(it, limits, length, shared, **options) for it in (count, 10 * count))
    print(many / few)
    assert many <= 12 * few
    assert (scheduler.reused_tokens > 0, scheduler.preemptions > 0) == (shared > 0, limits.pages == 8)
