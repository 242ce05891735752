"""Leaks that the first inputs hide, and what the check of a padding must itself leave alone."""

import io
import warnings

import pytest
import torch
from support.graphs import Hidden, assert_same, blamed, replays

from graphsafe import Bucket, eager, graphed
from graphsafe.runtime.journal import Journal

X = Bucket([16, 32], {"x": (1, 0)})
BOTH = Bucket([16, 32], {"x": (1, 0), "y": (1, 0)})


def noise(device, length=10):
    return torch.randn(2, length, device=device)


def through_a_section(x):
    top = x.amax(1)
    LOOK(top)
    return top


LOOK = eager(lambda top: None)
# A function, its bucket, the inputs that hide its leak, and those that show it.
HIDDEN = {
    "zeros": (lambda x, y: (x * y).mean(1), BOTH, lambda x: (x * 0, x * 0 + 1), lambda x: (x, x * 0 + 1)),
    "ones": (lambda x, y: (x * y).amax(1), BOTH, lambda x: (x * 0 + 1,) * 2, lambda x: (-x, x * 0 + 1)),
    "like signs": (lambda x, y: (x * y).amax(1), BOTH, lambda x: (x, x * 2), lambda x: (x, -x)),
    "integers": (lambda x: x.amax(1), X, lambda x: (x.long(),), lambda x: (-x.long(),)),
    "section": (through_a_section, X, lambda x: (x,), lambda x: (-x,)),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_leak_that_the_first_inputs_hide(device, name, monkeypatch):
    function, bucket, hiding, showing = HIDDEN[name]

    def run():
        step, x = graphed(function, buckets=bucket), noise(device).abs() + 2
        for inputs in (*[hiding] * 4, showing):
            given = [it.clone() for it in inputs(x)]
            assert_same(step(*given), function(*given))
        return step

    assert blamed(run())[0] == "H23"
    monkeypatch.setattr("graphsafe.runtime.padding.probes.data_among", lambda tensors: [])
    monkeypatch.setattr("graphsafe.runtime.padding.probes.takes_made_up_data", lambda trace: False)
    with pytest.raises(AssertionError):
        run()


def test_a_leak_that_is_no_larger_than_half_precision_rounds(device):
    step = graphed(lambda x: x.mean(1), buckets=Bucket([64], {"x": (1, 0)}))
    for _ in range(5):
        x = (noise(device, 62) + 3).bfloat16()
        assert_same(step(x), x.mean(1))
    assert (blamed(step)[0], replays(step) > 0) == ("H23", True)


def test_a_leak_behind_a_weight_that_starts_as_zero(device):
    gate = torch.zeros(1, device=device)
    step, x = graphed(lambda x: x + gate * x.mean(), buckets=X), noise(device) + 3
    for _ in range(5):
        step(x)
    assert (replays(step), step.stats().fallbacks) == (3, ())
    gate.fill_(1)
    assert_same(step(x), x + x.mean())


def test_an_index_that_counts_from_the_end(device):
    step, x = graphed(lambda x, at: x[:, at] * 2, buckets=X, data=["at"]), noise(device)
    for at in (0, 1, 2, 3, -1, -2, -1, -3):
        assert_same(step(x, at), x[:, at] * 2)
    assert replays(step) >= 3


SHARING = {
    "the argument": lambda x: [x.mul_(2)],
    "a row of it": lambda x: [x[1]],
    "split": lambda x: [x.unflatten(1, (-1, 2))],
    "two outputs": lambda x: [y := x + 1, y[1], y[:, 0], y.T],
    "transposed": lambda x: [(x + 1).T],
    "a copy of an odd layout": lambda x: [x.contiguous().mul_(2)],
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("length", [10, 16])
@pytest.mark.parametrize("name", SHARING)
def test_outputs_share_memory_as_they_would_eagerly(device, name, length, transposed):
    def outcome(function, transposed):
        x = torch.arange(2.0 * length, device=device)
        x = x.view(length, 2).T if transposed else x.view(2, length)
        results = function(x)
        results[0].add_(100)
        return x, results, results[0] is x, transposed or [it.stride() for it in results]

    step = graphed(SHARING[name], buckets=X)
    for odd in (*[False] * 5, *[transposed] * 4):
        assert_same(outcome(step, odd), outcome(SHARING[name], odd))
    assert (replays(step) >= 4, step.stats().fallbacks) == (True, ())


@pytest.mark.parametrize("prepared", [False, True])
def test_no_effect_comes_from_a_length_that_no_call_had(device, prepared):
    log, short = io.StringIO(), []

    def function(x):
        if x.shape[1] == (3 if prepared else 16):
            short.append(1)
            log.write("unusual")
        return x * 2

    step = graphed(function, buckets=X, late_captures=not prepared)
    if prepared:
        step.prepare([noise(device)])
    for length in (10, 11, 10, 10, 10):
        step(noise(device, length))
    assert (log.getvalue(), short, replays(step) > 0) == ("", [], True)


@pytest.mark.parametrize("when", [10, 16])
def test_warnings_are_those_of_the_real_length(device, when):
    def function(x):
        if x.shape[1] == when:
            warnings.warn("that length", stacklevel=1)
        return x * 2

    step = graphed(function, buckets=X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(8):
            step(noise(device))
    assert (sum("that length" in str(it.message) for it in caught), replays(step) > 0) == (
        8 * (when == 10),
        True,
    )


def test_the_check_leaves_alone_what_the_call_does_not_write(device, monkeypatch):
    cache, others, drawn = torch.zeros(2, 4, device=device), Hidden(0), []
    step = graphed(lambda x: cache[0].add_(x.sum()) + 0, buckets=X)
    restore = Journal.restore

    def after_another_thread(self):
        others.value += 1
        cache[1] += 1
        drawn.append(torch.randint(2**62, ()).item())
        restore(self)

    for _ in range(4):
        step(torch.ones(2, 9, device=device))
    monkeypatch.setattr(Journal, "restore", after_another_thread)
    for length in (10, 11, 12):
        step(torch.ones(2, length, device=device))
    assert (cache[1, 0], len(set(drawn)), step.stats().fallbacks) == (others.value, len(drawn), ())
    assert others.value >= 3


def test_spare_state_is_disregarded_and_kept(device):
    cache = torch.full((4,), 7.0, device=device)
    step = graphed(lambda x: x * cache[3], buckets=Bucket([16], {"x": (1, 0)}, spare=[cache[3:]]))
    assert [step(torch.ones(2, 10, device=device))[0, 0] for _ in range(4)] == [7] * 4


def by_lengths(x, lengths):
    return x[torch.arange(2, device=x.device), lengths - 1]


@pytest.mark.parametrize(
    "function", [by_lengths, lambda x, lengths: x[:, :4].mean(1), lambda x, _: x[:, [3, 5]]]
)
def test_prepare_is_not_misled_by_lengths_that_it_makes_up(device, function):
    def arguments(length):
        ends = torch.tensor([length, length - 1], device=device)
        return noise(device, length), ends if function is by_lengths else None

    step = graphed(function, buckets=X, late_captures=False, strict=True)
    step.prepare([arguments(9)])
    before = step.stats()
    for length in (9, 6, 20, 20):
        given = arguments(length)
        assert_same(step(*given), function(*given))
    assert (before.calls, replays(step) - before.replays) == (4, 4)
