"""`verify=True` finds what the guards cannot see, and changes nothing else."""

import pytest
import torch
from support.graphs import Hidden, assert_same, blamed, replays, settle

from graphsafe import Bucket, HazardError, eager, graphed

HIDDEN = Hidden(1.0)


def hidden():
    return HIDDEN.value


def stateful(device):
    state, calls = torch.zeros(3, device=device), []
    private = torch.zeros(3, device=device)
    generator = torch.Generator(device).manual_seed(0)

    @eager
    def note(y):
        calls.append(y.sum().item())
        private.add_(y.mul_(2) + torch.rand(3, device=device))
        state.add_(1)
        return private * 2

    def function(x):
        state.add_(x.add_(1) + torch.rand(3, device=device, generator=generator))
        y = state * 2
        return note(y) + y + torch.rand_like(x), state

    return function, (state, calls, private)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_state_generators_and_sections_advance_once_a_call(device, mode):
    def outcomes(wrap):
        torch.manual_seed(0)
        function, state = stateful(device)
        step, found = wrap(function), []
        for _ in range(5):
            x = torch.randn(3, device=device)
            with mode():
                found.append((step(x)[0], x))
        return step, (found, state)

    step, found = outcomes(lambda function: graphed(function, verify=True, strict=True))
    assert_same(found, outcomes(lambda function: function)[1])
    assert (replays(step), step.stats().verified) == (4, 4)


def scaled(x, state):
    y = x.sin()
    return y * hidden() + 1


def into_state(x, state):
    state.add_(hidden())
    return x + 1


def skipping(x, state):
    if hidden() == 1:
        state.add_(1)
    return x + 1


@pytest.mark.parametrize(
    ("function", "symptom", "line"),
    [
        (scaled, r"`result` differs.*mul.*1\.0\) where .*3\.0\)", "return y * hidden() + 1"),
        (into_state, "what it leaves in an argument differs", "state.add_(hidden())"),
        (skipping, "what it leaves in an argument differs", "return x + 1"),
    ],
)
def test_a_stale_graph_is_caught_at_the_operation(device, monkeypatch, function, symptom, line):
    x, states = torch.ones(2, device=device), [torch.zeros(2, device=device) for _ in range(3)]
    verified, trusting = graphed(function, verify=True), graphed(function)
    for _ in range(3):
        for run, state in zip((verified, trusting, function), states, strict=True):
            run(x, state)
    monkeypatch.setattr(HIDDEN, "value", 3.0)
    expected = function(x, states[2])
    assert not (torch.equal(trusting(x, states[1]), expected) and torch.equal(states[1], states[2]))
    with pytest.raises(HazardError, match=symptom):
        verified(x, states[0])
    assert blamed(verified)[1] == line
    assert_same((verified(x, states[0]), states[0]), (function(x, states[2]), states[2]))


def test_padding_that_leaks_is_caught_at_the_operation(device):
    def function(x):
        y = x.exp()
        total = y.sum()
        return y / total

    step = graphed(function, buckets=Bucket([8], {"x": (0, 0)}), verify=True)
    harmless = graphed(function, buckets=Bucket([8], {"x": (0, -torch.inf)}), verify=True)
    with pytest.raises(HazardError, match=r"aten\.sum.* is the first operation"):
        for length in (8, 3):
            step(torch.randn(length, device=device))
    for length in (8, 3, 8, 3):
        harmless(torch.randn(length, device=device))
    assert blamed(step) == ("H23", "total = y.sum()")
    assert (harmless.stats().verified, harmless.stats().fallbacks) == (3, ())


def test_numbers_that_are_data_are_checked_against_python_numbers(device):
    x = torch.ones(2, device=device)
    fine = graphed(lambda x, t: x * (1 - t), data="t", verify=True)
    typed = graphed(lambda x, t: x * (2 if type(t) is float else 3), data="t", verify=True)
    with pytest.raises(HazardError, match="first operation"):
        for t in (0.1, 0.2):
            fine(x, t), typed(x, t)
    assert fine.stats().verified == 1


def test_the_budget_is_kept_and_what_it_skips_is_reported(device):
    cache = torch.zeros(1000, device=device)
    for budget, verified in ((8000, 2), (7999, 0)):
        step = graphed(lambda x: cache.add_(x).sum(), verify=True, verify_bytes=budget)
        cache.zero_()
        assert [step(torch.ones(1, device=device)).item() for _ in range(3)] == [1000, 2000, 3000]
        assert (step.stats().verified, step.stats().unverified) == (verified, 2 - verified)
    assert "2 were not" in step.explain(rerun=False)


def test_a_section_that_returns_other_strides_is_no_mismatch(device):
    either = eager(lambda x: x * 2 if x[0, 0] > 0 else (x.T * 2).contiguous().T)
    step = graphed(lambda x: either(x) + x, verify=True)
    assert [step(torch.full((2, 2), value, device=device))[0, 1] for value in (1, 1, -1)] == [3, 3, -3]


def test_the_environment_turns_it_on(device, monkeypatch):
    monkeypatch.setenv("GRAPHSAFE", "verify")
    step = graphed(torch.log)
    settle(step, torch.log, torch.tensor([-1.0, 0, 1], device=device))
    assert step.stats().verified == 2
