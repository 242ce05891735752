"""Eager sections: Python that runs in every call, between the segments of a graph."""

import dataclasses
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.graphs import assert_same, blamed, replays, settle

from graphsafe import HazardError, eager, graphed


def test_tensors_flow_in_and_out_inside_loops_and_nested_calls(device):
    def make():
        seen = []

        @eager
        def normalise(y, step, *, floor):
            seen.append((step, y))
            return {"y": y / max(y.abs().max().item(), floor), "nothing": None}

        def layer(y, step):
            return normalise(y.sin() * 3, step, floor=0.5)["y"] + y

        def function(x):
            y = x * 2
            for step in range(3):
                y = layer(y, step)
            return y + x

        return seen, function

    (our_log, ours), (their_log, theirs) = make(), make()
    step = graphed(ours, strict=True)
    for _ in range(6):
        x = torch.randn(5, device=device)
        assert_same(step(x), theirs(x))
    assert_same(our_log, their_log)  # What it kept was not overwritten.
    assert (len(our_log), replays(step)) == (18, 5)


@pytest.mark.parametrize("borrow", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_of_a_section_reach_the_graph_the_caller_and_the_state(device, borrow, mode):
    def make():
        state = torch.zeros(4, device=device)

        @eager(borrow=borrow)
        def bump(x, y, tail, state):
            assert torch.is_inference_mode_enabled() == (mode is torch.inference_mode)
            assert not torch.is_grad_enabled()
            x.add_(1), y.mul_(2), state.add_(y), tail.add_(y[0].item())

        def function(x):
            y = x + state
            bump(x, y, y[2:], state)
            return x * y + state

        return state, function

    (our_state, ours), (their_state, theirs) = make(), make()
    step = graphed(ours, strict=True)
    for _ in range(4):
        x = torch.randn(4, device=device)
        twin = x.clone()
        with mode():
            assert_same((step(x), x, our_state), (theirs(twin), twin, their_state))
    assert replays(step) == 3


class Counted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen_frames, self.history, self.gain = 0, [], 2

    @eager
    def note(self, y):
        self.seen_frames += len(y)
        self.history.append(y.sum().item())
        return torch.full((), self.seen_frames, device=y.device)

    def forward(self, x):
        return self.note(x * self.gain) + x


def test_attributes_that_only_sections_use_are_theirs_and_the_rest_stay_guarded(device):
    ours, theirs = Counted(), Counted()
    step = graphed(ours, strict=True)
    for gain in [2] * 6 + [3] * 4:
        ours.gain = theirs.gain = gain
        x = torch.randn(3, device=device)
        assert_same(step(x), theirs(x))
    assert (ours.seen_frames, ours.history) == (30, theirs.history)
    assert replays(step) == 7


def test_an_attribute_that_a_section_changes_and_the_graph_reads_falls_back(device):
    class Reads(Counted):
        def forward(self, x):
            self.note(x)
            return x + self.seen_frames

    step, x = graphed(Reads()), torch.zeros(1, device=device)
    assert [step(x).item() for _ in range(8)] == list(range(1, 9))
    assert blamed(step) == ("H12", "self.seen_frames += len(y)")


def test_such_a_change_in_a_replay_is_refused(device):
    class Flips(torch.nn.Module):
        sign = 1

        @eager
        def watch(self, x):
            if x.item() > 5:
                self.sign = -1

        def forward(self, x):
            self.watch(x)
            return x * self.sign

    step = graphed(Flips())
    settle(step, step.__wrapped__, torch.ones(1, device=device))
    with pytest.raises(HazardError, match=r"self\.sign"):
        step(torch.full((1,), 9.0, device=device))
    assert step(torch.ones(1, device=device)).item() == -1


@pytest.mark.parametrize("written_later", [False, True])
def test_a_section_that_returns_its_argument(device, written_later):
    look = eager(lambda y: y)

    def function(x):
        y = x + 1
        same = look(y)
        return y + (same.mul_(2) if written_later else same * 2)

    settle(graphed(function, strict=True), function, torch.randn(3, device=device))


def test_a_section_that_returns_its_argument_only_sometimes(device):
    repair = eager(lambda y: torch.zeros_like(y) if y.isnan().any() else y)

    def function(x):
        return repair(x.log()) + 1

    step = graphed(function, strict=True)
    for value in (1.0, -1.0):
        settle(step, function, torch.full((2,), value, device=device))
    assert step.stats().captures == 1


def test_objects_are_those_of_the_current_call(device):
    @dataclasses.dataclass
    class Parts:
        y: torch.Tensor
        scale: float

    class Sink:
        total = 0.0

    @eager
    def collect(sink, parts):
        sink.total += parts.y.item() * parts.scale

    step = graphed(lambda x, sink: collect(sink, Parts(x + 1, 2.0)), strict=True)
    sinks = [Sink() for _ in range(6)]
    for value, sink in enumerate(sinks):
        step(torch.full((1,), float(value), device=device), sink)
    assert [sink.total for sink in sinks] == [2, 4, 6, 8, 10, 12]
    assert replays(step) >= 3


def _append(items, y):
    items.append(y)


def _through_list(x):
    items = []
    eager(_append)(items, x + 1)
    return items[0]


BROKEN = {
    "value": ("H10", lambda x: x * eager(torch.Tensor.item)(x.sum())),
    "closure": ("H12", lambda x: eager(lambda: x + 1)()),
    "list": ("H12", _through_list),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_section_that_a_graph_cannot_hold_falls_back(device, name):
    hazard, function = BROKEN[name]
    step = graphed(function)
    for _ in range(4):
        x = torch.randn(3, device=device)
        assert_same(step(x), function(x))
    assert (blamed(step)[0], replays(step)) == (hazard, 0)
    assert "eager(" in blamed(step)[1]


def test_a_shape_that_changes_falls_back_in_a_capture_and_is_refused_in_a_replay(device):
    positive = eager(lambda x: x[x > 0])
    ones, mixed = torch.ones(3, device=device), torch.tensor([1.0, -1, 1], device=device)
    early, late = (graphed(lambda x: positive(x * 2).sum()) for _ in range(2))
    assert [early(x).item() for x in (ones, mixed, ones)] == [6, 4, 6]
    assert [late(ones).item() for _ in range(3)] == [6] * 3
    with pytest.raises(HazardError, match=r"float32\[2\], and .*\[3\] before"):
        late(mixed)
    assert (late(mixed).item(), blamed(early)[0], blamed(late)[0]) == (4, "H1", "H1")


def test_an_exception_of_a_section_arrives_unchanged(device):
    state = torch.zeros(1, device=device)

    @eager
    def validate(x):
        if x.item() < 0:
            raise LookupError("mine")

    step = graphed(lambda x: (state.add_(1), validate(x), state.add_(10))[-1] + 0)
    for value in (1, -1, 1, 1, -1, 1):
        x = torch.full((1,), value, device=device)
        if value > 0:
            step(x)
        else:
            with pytest.raises(LookupError, match="mine"):
                step(x)
    assert (state.item(), step.stats().fallbacks) == (46, ())
    assert replays(step) == 4


def test_graphed_functions_and_sections_call_each_other(device):
    inner = graphed(torch.cos)

    @eager
    def again(x, depth):
        return inner(x) + (step(x, depth - 1) if depth else 0)

    def function(x, depth):
        return again(inner(x) * 2, depth) + 1

    def plain(x, depth):
        y = x.cos() * 2
        return y.cos() + (plain(y, depth - 1) if depth else 0) + 1

    step = graphed(function, strict=True)
    for _ in range(6):
        x = torch.randn(3, device=device)
        assert_same(step(x, 2), plain(x, 2))
    assert replays(step) == 5
    assert replays(inner) > 5


def test_draws_inside_and_outside_sections_keep_their_order(device):
    noisy = eager(lambda y: y + torch.rand_like(y) * random.random())

    def function(x):
        return noisy(x + torch.rand_like(x)) * torch.rand_like(x)

    def draws(run):
        torch.manual_seed(1), random.seed(1)
        return [run(torch.zeros(3, device=device)) for _ in range(5)]

    step = graphed(function, strict=True)
    assert_same(draws(step), draws(function))
    assert replays(step) == 4


def test_a_section_keeps_the_modes_that_the_function_set(device):
    layer = torch.nn.Linear(4, 4).to(device)
    inside = eager(layer)

    def function(x):
        with torch.autocast(device, torch.bfloat16):
            y = inside(x + 1)
        return y, inside(x)

    settle(graphed(function, strict=True), function, torch.randn(2, 4, device=device))


@pytest.mark.gpu
def test_segments_reuse_each_others_memory():
    through = eager(lambda y: y + 1, borrow=True)

    def function(x):
        y = x.expand(8 << 20) + 0
        for _ in range(20):
            y = through(y * 2) / 2
        return y.sum()

    step = graphed(function, strict=True)
    settle(step, function, torch.ones(1, device="cuda"))
    assert step.stats().bytes < 6 * (32 << 20)


def test_a_section_that_keeps_what_is_then_written_falls_back(device):
    kept = []
    keep = eager(lambda y: kept.append(y.detach()))

    def function(x):
        y = x + 1
        keep(y)
        return y.add_(1)

    step = graphed(function)
    for _ in range(4):
        step(torch.ones(1, device=device))
    assert ([it.item() for it in kept], blamed(step)) == ([3] * 4, ("H19", "keep(y)"))


def test_a_section_may_wait_for_a_thread_that_captures(device):
    inner = graphed(lambda x: x * 3)
    with ThreadPoolExecutor(1) as pool:
        elsewhere = eager(lambda y: pool.submit(inner, y).result(timeout=60))
        step = graphed(lambda x: elsewhere(x + 1) * 2, strict=True)
        assert [step(torch.full((1,), value, device=device)).item() for value in range(4)] == [6, 12, 18, 24]
    assert (replays(step), replays(inner), gc.isenabled()) == (3, 3, True)
