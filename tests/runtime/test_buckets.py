"""Padding to buckets, and preparing ahead of time."""

import functools
import random

import pytest
import torch
import transformers
from support.graphs import Hidden, assert_same, blamed, replays
from torch.nn import functional

from graphsafe import Bucket, HazardError, InputError, eager, graphed

LENGTH = Bucket([8, 16, 32], {"x": (1, 0.0)})
OUTPUTS = {
    "same": lambda x: x.cumsum(1),
    "multiple": lambda x: x.repeat_interleave(3, 1),
    "fraction": lambda x: (x[:, ::4] * 2, functional.pad(x, (1, 0))[:, 2::2] + 1),
    "offset": lambda x: functional.pad(x, (2, 0)),
    "rounded up": lambda x: functional.pad(x, (0, -x.shape[1] % 8)) * 2,
    "square": lambda x: x[:, :, None] * x[:, None],
    # Widths that are multiples of a bucket, and must not be cut.
    "mixed": lambda x: {
        "each": x[..., None].expand(-1, -1, 32) + 1,
        "pooled": x.abs().amax(1, True).repeat(1, 64),
    },
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs_are_cut_back(device, name):
    function, draw = OUTPUTS[name], random.Random(0)
    step = graphed(function, buckets=LENGTH, strict=True)
    for _ in range(60):
        x = torch.randint(9, (2, draw.randint(1, 32)), device=device).float()
        torch.testing.assert_close(step(x), function(x), rtol=0, atol=0, check_stride=False)
    assert step.stats().captures == 3
    assert replays(step) >= 48


def test_bert_with_a_batch_and_a_length(device):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=32, num_attention_heads=2, num_hidden_layers=2, intermediate_size=64
    )
    model, draw = transformers.BertModel(config).to(device).eval(), random.Random(0)
    buckets = [
        Bucket([1, 4], {"input_ids": (0, 0), "attention_mask": (0, 1)}),
        Bucket([16, 32], {"input_ids": (1, 0), "attention_mask": (1, 0)}),
    ]
    step = graphed(model, buckets=buckets, late_captures=False, strict=True, verify=True)

    def inputs(rows, length):
        ids = torch.randint(50, (rows, length), device=device)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    step.prepare([inputs(2, 9)])
    before = step.stats()
    for _ in range(20):
        given = inputs(draw.randint(1, 4), draw.randint(1, 32))
        found = step(**given)
        torch.testing.assert_close(dict(found), dict(model(**given)), rtol=1e-3, atol=1e-4)
        assert found.last_hidden_state.is_contiguous()
    after = step.stats()
    assert (before.captures, after.captures, after.replays - before.replays, after.verified) == (4, 4, 20, 20)


def scatter(cache):
    def function(slots, values):
        cache.index_copy_(0, slots, values)
        return values.mul_(2) + 1

    return function


@pytest.mark.parametrize("spare_slot", [0, 3])
def test_padding_is_refilled_in_every_call_and_verify_sees_where_it_lands(device, spare_slot):
    ours, theirs = (torch.zeros(9, device=device) for _ in range(2))
    rows = Bucket([4], {"slots": (0, spare_slot), "values": (0, -1.0)}, spare=[ours[0]])
    step = graphed(scatter(ours), buckets=rows, verify=True)

    def run():
        for count in (4, 2, 4, 1, 3, 2):
            slots, values = torch.randperm(4, device=device)[:count] + 4, torch.randn(count, device=device)
            twin = values.clone()
            assert_same(
                (step(slots, values), values, ours[1:]), (scatter(theirs)(slots, twin), twin, theirs[1:])
            )

    if spare_slot == 0:
        run()
        assert replays(step) == 5
    else:
        with pytest.raises(HazardError, match=r"what it leaves in `cache` differs.*H23"):
            run()


def test_a_side_effect_never_sees_a_padded_length(device):
    class Streaming(torch.nn.Module):
        offset = 0

        def forward(self, x):
            self.offset += x.shape[1]
            return x + 1

    model = Streaming()
    step = graphed(model, buckets=LENGTH)
    for length in (3, 3, 8, 5, 3, 3):
        step(torch.ones(1, length, device=device))
    assert (model.offset, blamed(step)[0]) == (25, "H12")


@pytest.mark.parametrize(
    "function", [lambda x: (x[:, :, None] * x[:, None]).flatten(), lambda x: (x + 1, x.shape[1])]
)
def test_outputs_that_cannot_be_cut_are_not_padded(device, function):
    step = graphed(function, buckets=LENGTH)
    for length in (5, 5, 5, 6, 8, 8, 7, 5, 5):
        x = torch.randn(1, length, device=device)
        assert_same(step(x), function(x))
    assert blamed(step)[0] == "H23"


@pytest.mark.parametrize(
    "function", [lambda x: x[:, :8] * 2, lambda x: (x * 2).squeeze(), OUTPUTS["rounded up"]]
)
@pytest.mark.parametrize("prepared", [False, True])
def test_rules_that_break_for_short_or_odd_lengths_are_not_trusted_there(device, function, prepared):
    step = graphed(function, buckets=Bucket([16, 32], {"x": (1, 0)}))
    if prepared:
        step.prepare([torch.ones(2, 10, device=device)])
    for length in (16, 32, 16, 10, 30, 10, 30, 20, 11, 5, 1):
        x = torch.randn(2, length, device=device)
        assert_same(step(x), function(x))


def test_another_head_on_the_model_is_not_taken_for_padding(device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3)).to(device)
    step = graphed(model, buckets=Bucket([8, 16], {0: (0, 0)}))
    for width in (3, 16):
        model[0] = torch.nn.Linear(2, width).to(device)
        for length in (3, 7, 5, 5, 12, 11):
            x = torch.randn(length, 2, device=device)
            torch.testing.assert_close(step(x), model(x))
    assert not step.stats().fallbacks


def convolutions(*shapes, bias=False):
    return torch.nn.Sequential(*(torch.nn.Conv1d(1, 1, *it, bias=bias) for it in shapes))


@pytest.mark.parametrize("shape", [(5, 4, 1), (3, 3, 0), (7, 5, 3, 2), (4, 7, 2)])
def test_sizes_come_from_the_operators(device, shape):
    model, draw = convolutions(shape).to(device), random.Random(0)
    step = graphed(model, buckets=Bucket([160], {"input": (2, 0.0)}), strict=True)
    for length in 2 * [54, 36, 85, 50, 146, 135, *(draw.randint(20, 160) for _ in range(10))]:
        x = torch.randn(1, 1, length, device=device)
        torch.testing.assert_close(step(x), model(x), rtol=1e-3, atol=1e-3)
    assert (step.stats().captures, replays(step)) == (1, 30)


STRIDED = {
    "convolution": lambda x: functional.conv1d(x[None], x.new_ones(1, 1, 5), stride=4, padding=1)[0],
    "branch": lambda x: x[:, ::3] * 2 if x.shape[1] > 500 else x[:, ::2] * 2,
    "clipped": lambda x: x[:, :700] + 1,
}


@pytest.mark.parametrize("name", STRIDED)
def test_shape_rules_spare_most_new_lengths_a_check(device, name):
    runs, draw = Hidden(0), random.Random(0)

    def function(x):
        runs.value += 1
        return STRIDED[name](x)

    step = graphed(function, buckets=Bucket([500, 1000], {"x": (1, 0.0)}), strict=True)
    for length in draw.sample(range(3, 1001), 400):
        x = torch.randint(9, (1, length), device=device).float()
        assert_same(step(x), STRIDED[name](x))
    assert (replays(step) >= 396, runs.value < 100) == (True, True)


def test_a_leak_at_some_lengths_is_found_at_the_first_of_them(device):
    model = convolutions((2, 2), (3, 1, 1)).to(device)  # An odd length leaves half a window.
    for weight in model.parameters():
        weight.fill_(1)
    step = graphed(model, buckets=Bucket([256], {"input": (2, 0.0)}))
    for length in (*range(6, 250, 6), 101, 101, 103):
        x = torch.randn(1, 1, length, device=device)
        torch.testing.assert_close(step(x), model(x), rtol=1e-2, atol=1e-2)
        assert bool(step.stats().fallbacks) == (length % 2 == 1)


def test_lengths_that_never_repeat_and_have_no_rule_stop_being_checked(device, monkeypatch):
    monkeypatch.setattr("graphsafe.runtime.padding.padding._FIRST_LENGTHS", 4)
    step = graphed(lambda x: x[: len(x)] + 1, buckets=Bucket([32], {"x": (0, 0.0)}))
    for length in (*range(2, 20), 19, 19):
        assert len(step(torch.ones(length, device=device))) == length
    assert (replays(step), blamed(step)[0]) == (7, "H27")


LEAKS = {
    "mean": lambda x, state: x - x.mean(),
    "length as a number": lambda x, state: x / x.shape[1],
    "last": lambda x, state: x[:, -1] + 1,
    "flip": lambda x, state: x.flip(1),
    "maximum, which positive inputs hide": lambda x, state: x.amax(1),
    "state": lambda x, state: state.add_(x.cos().sum()) * 0,
    "beside a masked score": lambda x, state: torch.cat([x.new_full((1, 1), -1e9), x - x.mean()], 1),
    "zeros over a cache": lambda x, state: state.mul_((x != 0).all()) + x,
    "draws": lambda x, state: x + torch.rand(x.shape[1], 64, device=x.device)[-1, 0],
    "at one length": lambda x, state: x + (x.shape[1] == 6),
}


@pytest.mark.parametrize("name", LEAKS)
def test_padding_that_leaks_never_reaches_a_result(device, name, monkeypatch):
    def outcomes(wrap):
        torch.manual_seed(0)
        state = torch.zeros((), device=device)
        step, inputs = wrap(lambda x: LEAKS[name](x, state)), torch.rand(1, 7, device=device) + 1
        found = [step(sign * inputs[:, :length].clone()) for sign in (1, -1) for length in (3, 4, 5, 6, 7)]
        found += [state.fill_(3).clone(), step(inputs[:, :3].clone())]
        return step, (found, state)

    padded, expected = functools.partial(graphed, buckets=LENGTH), outcomes(lambda it: it)[1]
    step, found = outcomes(padded)
    assert_same(found, expected)
    assert blamed(step)[0] == "H23"
    assert replays(step) > 0  # Each length gets a graph of its own.
    monkeypatch.setattr("graphsafe.runtime.comparison.Comparison.symptoms", lambda *_: iter(()))
    with pytest.raises(AssertionError):
        assert_same(outcomes(padded)[1], expected)


def test_a_leak_is_an_error_if_strict_and_leaves_the_eager_state(device):
    total = torch.zeros((), device=device)
    step = graphed(lambda x: total.add_(x.exp().sum()) + 0, buckets=LENGTH, strict=True)
    with pytest.raises(HazardError, match="not the eager call"):
        for _ in range(3):
            step(torch.zeros(1, 3, device=device))
    assert total == 9


@pytest.mark.parametrize("pooled", [False, True])
def test_a_section_runs_once_and_never_sees_padding(device, pooled):
    seen = []
    note = eager(lambda y: seen.append(y.numel()))
    step = graphed(lambda x: (note(x.sum(1) if pooled else x), x + 1)[1], buckets=LENGTH)
    lengths = [3, 4, 5, 3, 4, 5, 3, 4, 5]
    for length in lengths:
        step(torch.ones(1, length, device=device))
    assert seen == ([1] * 9 if pooled else lengths)
    assert (replays(step) > 2, bool(step.stats().fallbacks)) == (True, not pooled)


def test_python_state_never_keeps_a_padded_length(device):
    longest = [0]

    def function(x):
        longest[0] = max(longest[0], x.shape[1])
        return x + 1

    step = graphed(function, buckets=LENGTH)
    for length in (5, 5, 5, 3, 4, 3):
        step(torch.ones(1, length, device=device))
    assert (longest, blamed(step)[0]) == ([5], "H23")


def test_state_too_large_to_check_is_not_padded(device, monkeypatch):
    monkeypatch.setattr("graphsafe.runtime.padding.check._room", lambda call: 0)
    cache = torch.zeros(64, device=device)
    step = graphed(lambda x: cache[:1].add_(x.shape[1]) + x, buckets=LENGTH, verify_bytes=100)
    for _ in range(5):
        step(torch.ones(1, 3, device=device))
    assert (cache[0], "raise verify_bytes" in step.explain(rerun=False)) == (15, True)


def test_prepare_checks_every_length_so_that_no_call_runs_python(device):
    runs = Hidden(0)

    def function(x):
        runs.value += 1
        return x.cumsum(1)

    step = graphed(function, buckets=LENGTH, late_captures=False, strict=True)
    step.prepare([torch.randn(2, 9, device=device)])
    before = runs.value
    for length in range(1, 33):
        x = torch.randint(9, (2, length), device=device).float()
        assert_same(step(x), x.cumsum(1))
    assert runs.value == before


def test_a_bucket_that_names_no_argument_is_refused():
    def takes_anything(input_ids=None, **rest):
        return rest

    for name in ("input_id", "y"):
        with pytest.raises(InputError, match=name):
            graphed(takes_anything, buckets=Bucket([4], {name: (0, 0)}))(x=torch.ones(2))
    step = graphed(takes_anything, buckets=Bucket([4], {"x": (0, 0)}))
    assert (step(x=torch.ones(2))["x"].tolist(), step()) == ([1, 1], {})


def test_bad_calls(device):
    step = graphed(lambda x, y=None: x + 1, buckets=Bucket([4], {"x": (0, 0), "y": (-1, 0)}))
    ones = torch.ones(9, device=device)
    for args, message in [
        ((ones[:2], ones[:3]), "lengths 2 and 3"),
        ((ones[0],), r"has shape \[\]"),
        (([1],), "is .1."),
    ]:
        with pytest.raises(InputError, match=message):
            step(*args)
    assert_same(step(ones), ones + 1)
    assert "longer than the largest bucket" in step.explain()


@pytest.mark.parametrize(
    "options",
    [
        ([], {"x": (0, 0)}),
        ([0], {"x": (0, 0)}),
        (8, {"x": (0, 0)}),
        ([8], {}),
        ([8], {"x": 0}),
        ([8], {"x": (0.5, 0)}),
    ],
)
def test_wrong_buckets_are_refused(options):
    with pytest.raises(InputError, match="buckets"):
        Bucket(*options)


class Stateful(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.norm, self.total, self.frames = (
            torch.nn.BatchNorm1d(2).to(device),
            torch.zeros(2, device=device),
            0,
        )
        self.generator = torch.Generator(device).manual_seed(5)

    @eager
    def count(self, x):
        self.frames += 1
        self.total += x.sum().item()

    def forward(self, x):
        x.add_(1)
        self.count(x)
        self.total.add_(
            torch.rand(2, device=x.device) + torch.rand(2, device=x.device, generator=self.generator)
        )
        return self.norm(x) + self.total

    def everything(self):
        return self.state_dict(), self.total, self.frames, self.generator.get_state()


def test_prepare_restores_what_it_writes_and_no_later_call_captures(device):
    ours, theirs = Stateful(device), Stateful(device)
    step, examples = graphed(ours, strict=True), [torch.ones(rows, 2, device=device) for rows in (2, 3)]
    torch.manual_seed(1)
    step.prepare(examples)
    drawn = torch.rand(1, device=device)
    torch.manual_seed(1)
    assert_same((drawn, ours.everything()), (torch.rand(1, device=device), theirs.everything()))
    assert all((example == 1).all() for example in examples)
    before = step.stats()
    for seed, rows in enumerate((2, 3, 2)):
        x, results = torch.randn(rows, 2, device=device), []
        for function in (step, theirs):
            torch.manual_seed(seed)
            results.append(function(x.clone()))
        assert_same((results[0], ours.everything()), (results[1], theirs.everything()))
    assert (step.stats().captures, step.stats().eager_calls) == (2, before.eager_calls)


def test_late_captures_can_be_forbidden(device):
    step = graphed(lambda x, scale=1: x * scale, late_captures=False)
    x = torch.ones(2, device=device)
    step.prepare([(x,), ((x,), {"scale": 2}), {"x": x, "scale": 3}])
    before = replays(step)
    assert [step(x)[0], step(x, scale=2)[0], step(x=x, scale=3)[0]] == [1, 2, 3]
    assert [len(step(x[:1])) for _ in range(5)] == [1] * 5
    assert (replays(step) - before, step.stats().captures, blamed(step)[0]) == (3, 3, "H27")
    with pytest.raises(HazardError, match="no graph was prepared"):
        graphed(torch.neg, late_captures=False, strict=True)(x)


def test_prepare_takes_back_python_side_effects_and_state_that_it_would_create(device):
    class Streaming(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.offset, self.seen, self.sum = 0, [], None

        def count(self, x):
            self.offset += 1
            self.seen.append(x)
            return x + self.offset

        def add(self, x):
            if self.sum is None:
                self.sum = torch.zeros_like(x)
            return self.sum.add_(x) + 0

    model, x = Streaming(), torch.ones(1, device=device)
    counting = graphed(model.count)
    counting.prepare([x])
    with pytest.raises(HazardError, match="creates its state"):
        graphed(model.add).prepare([x])
    assert (model.offset, model.seen, model.sum, blamed(counting)[0]) == (0, [], None, "H12")


def test_prepare_refuses_what_cannot_work(device):
    x = torch.ones(1, 3, device=device)
    for examples in (x, [], 3):
        with pytest.raises(InputError, match="example"):
            graphed(torch.neg).prepare(examples)
    with pytest.raises(InputError, match="3 graphs"):
        graphed(OUTPUTS["same"], buckets=LENGTH, max_graphs=2).prepare([x])
    with pytest.raises(HazardError, match="do not all fit"):
        graphed(torch.neg, max_graphs=1).prepare([x, x[0]])
