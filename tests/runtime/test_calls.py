"""Keys, arguments and results."""

import collections
import copy
import dataclasses
import operator
import threading

import pytest
import torch
import transformers
from support.graphs import Hidden, assert_same, bare_graph, replays, settle
from support.process import run_code

from graphsafe import Bucket, HazardError, graphed


def test_a_call_is_observed_then_captured_then_replayed(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4)).to(device)
    step = graphed(model, strict=True)
    for _ in range(5):
        x = torch.randn(3, 8, device=device)
        assert_same(step(x), model(x))
    stats = step.stats()
    assert (stats.calls, stats.eager_calls, stats.captures, stats.replays, stats.graphs) == (5, 1, 1, 4, 1)
    assert "5 calls, 4 replayed" in step.explain()


def test_each_call_executes_once(device):
    total = torch.zeros(2, device=device)
    step = graphed(lambda x: total.add_(x).clone())
    assert [step(torch.ones(2, device=device))[0].item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert replays(step) == 4


def test_replays_do_not_run_the_python(device):
    heard = Hidden(0)

    @graphed
    def step(x):
        heard.value += 1
        return x + 1

    for _ in range(6):
        step(torch.ones(1, device=device))
    assert (heard.value, replays(step)) == (2, 5)


@dataclasses.dataclass
class Options:
    scale: float
    shift: torch.Tensor


@pytest.mark.parametrize("values", [(2, 3), (1, 1.0, True), (0.0, -0.0), (float("nan"), float("inf"))])
def test_values_are_part_of_the_key(device, values):
    def function(x, scale):
        return 1 / (x * scale), x * scale

    step, x = graphed(function), torch.ones(3, device=device, dtype=torch.bool)
    for value in values:
        settle(step, function, x, scale=value)
    assert step.stats().graphs == len(values)


def test_structures_are_keyed_and_their_tensors_copied(device):
    pair = collections.namedtuple("pair", "left right")

    def function(options, rest):
        return {"sum": options.scale * rest["pair"].left + options.shift, "more": [rest["pair"].right * 2, 5]}

    step = graphed(function)
    for scale in (2.0, 2.0, 2.0, 3.0, 3.0, 2.0):
        a, b, c = (torch.randn(4, device=device) for _ in range(3))
        arguments = Options(scale, a), {"pair": pair(b, c)}
        assert_same(step(*arguments), function(*arguments))
    assert (step.stats().graphs, replays(step)) == (2, 4)


def test_the_users_key_selects_graphs(device):
    scale, x = Hidden(1), torch.ones(2, device=device)

    def function(x):
        return x * scale.value

    step, unkeyed = graphed(function, key=lambda x: scale.value), graphed(function)
    settle(unkeyed, function, x)
    settle(step, function, x)
    scale.value = 3
    settle(step, function, x)
    assert not torch.equal(unkeyed(x), function(x))


def test_modes_are_part_of_the_key(device):
    model = torch.nn.Linear(8, 8).to(device)
    step, x = graphed(model), torch.randn(2, 8, device=device)
    settle(step, model, x)
    with torch.inference_mode():
        settle(step, model, x)
        assert step(x).is_inference()
    with torch.autocast(device, torch.bfloat16, cache_enabled=True):
        settle(step, model, x)
    model.weight.mul_(2)
    with torch.autocast(device, torch.bfloat16):
        settle(step, model, x)
    assert not step(x).is_inference()
    assert step.stats().graphs == 3


@pytest.mark.parametrize(
    "views",
    [
        lambda t: (t, t),
        lambda t: (t[:3], t[2:5]),
        lambda t: (t[:3], t[3:]),
        lambda t: (t[::2], t[1::2]),
        lambda t: (t[1:4], t[2].expand(3)),
        lambda t: (t, t.view(torch.int32)),
    ],
)
def test_written_and_aliased_arguments_behave_as_they_do_eagerly(device, views):
    def function(a, b):
        a.mul_(2)
        return a + b

    step = graphed(function)
    settle(step, function, torch.zeros(3, device=device), torch.ones(3, device=device))
    for _ in range(4):
        ours = torch.randn(6, device=device)
        theirs = ours.clone()
        assert_same(step(*views(ours)), function(*views(theirs)))
        assert_same(ours, theirs)
    assert replays(step) >= 5


def test_an_argument_that_is_also_state_is_not_copied(device):
    def make():
        state = torch.ones(4, device=device)
        return state, lambda x: state.add_(1) * x

    (our_state, ours), (their_state, theirs) = make(), make()
    step, other = graphed(ours), torch.ones(4, device=device)
    for aliased in (False, False, False, True, True, True, False):
        assert_same(step(our_state if aliased else other), theirs(their_state if aliased else other))
    assert replays(step) == 5


def test_results_are_copies_unless_borrowed_and_a_loan_expires(device):
    copied, borrowed = graphed(torch.neg), graphed(torch.neg, borrow=True)
    inputs = [torch.full((2,), float(value), device=device) for value in range(4)]
    assert [result[0].item() for result in [copied(x) for x in inputs]] == [0, -1, -2, -3]
    _, old, _, new = [borrowed(x) for x in inputs]
    assert (old.data_ptr(), old.shape, new[0].item()) == (new.data_ptr(), new.shape, -3)
    for use in (lambda: old + 1, old.tolist, lambda: new.copy_(old), lambda: borrowed(old)):
        with pytest.raises(HazardError, match="H18"):
            use()
    assert "expired" in repr(old)
    assert borrowed(new)[0] == 3  # Still good as the next call's argument.
    assert replays(copied) == 3 < replays(borrowed)


@pytest.mark.gpu
def test_a_bare_graph_overwrites_a_kept_result():
    bare = bare_graph(torch.neg, torch.zeros(1, device="cuda"))
    kept = bare(torch.ones(1, device="cuda"))
    bare(torch.zeros(1, device="cuda"))
    assert kept.item() != -1


def test_results_alias_what_they_would_alias_eagerly(device):
    state = torch.zeros(4, device=device)

    @graphed
    def step(x):
        y = x[None] * 2
        return x, x[1:], state[2:], y, y.T, y.expand(3, 4)

    for _ in range(4):
        x = torch.randn(8, device=device)[4:]
        same, tail, of_state, y, transposed, expanded = step(x)
        assert same is x
        assert (tail.data_ptr(), of_state.data_ptr()) == (x[1:].data_ptr(), state[2:].data_ptr())
        assert y.data_ptr() == transposed.data_ptr() == expanded.data_ptr()
        assert expanded.stride() == (0, 1)
        assert_same(transposed, x[:, None] * 2)
    assert replays(step) == 3


def test_static_arguments_are_used_in_place_and_guarded_by_storage(device):
    def function(x, cache):
        cache[0] += x
        return cache.sum()

    step, x = graphed(function, static=["cache"]), torch.ones(2, device=device)
    first, second = torch.zeros(2, 100_000, 2, device=device)
    assert [step(x, first).item() for _ in range(3)] == [2, 4, 6]
    assert [step(x, cache=second).item() for _ in range(3)] == [2, 4, 6]
    assert [step(x, second).item() for _ in range(3)] == [8, 10, 12]
    assert step(x, first).item() == 8
    assert (step.stats().captures, replays(step)) == (3, 7)
    assert device == "cuda" or step.stats().bytes < first.nbytes


def test_random_draws_continue_the_generators(device):
    def make():
        own = torch.Generator(device).manual_seed(3)
        return lambda x: x + torch.randn(4, device=device) + torch.rand(4, device=device, generator=own)

    def draws(function):
        torch.manual_seed(7)
        return [function(torch.zeros(4, device=device)) for _ in range(5)]

    step = graphed(make())
    assert_same(draws(step), draws(make()))
    assert replays(step) == 4


def test_methods_and_nested_functions(device):
    class Block(torch.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = scale

        @graphed(strict=True)
        def forward(self, x):
            return x * self.scale

    two, three, x = Block(2), Block(3), torch.ones(2, device=device)
    outer = graphed(lambda x: two(three(x)))
    for _ in range(4):
        assert (two(x)[0], three(x)[0], outer(x)[0]) == (2, 3, 6)
    assert (replays(two.forward), replays(outer)) == (6, 3)
    three.scale = 5
    assert outer(x)[0] == 10


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_unmodified_transformers_models_replay(device, mode):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).to(device).eval()
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).to(device).eval()
    for model, field in ((bert, "last_hidden_state"), (llama, "logits")):
        step = graphed(model)
        for _ in range(5):
            ids = torch.randint(50, (2, 7), device=device)
            with mode():
                found, expected = step(ids), model(ids)
            assert type(found) is type(expected)
            torch.testing.assert_close(found[field], expected[field])
        assert replays(step) >= 3, step.explain()


def test_threads_on_their_own_streams_get_their_own_answers(device):
    weight, wrong = torch.eye(256, device=device), []
    step = graphed(lambda x: x @ weight @ weight)
    if device == "cuda":
        torch.cuda.synchronize()

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            results = [step(torch.full((256, 256), value, device=device)) for _ in range(30)]
            wrong.extend(value for result in results if not (result == value).all())

    threads = [threading.Thread(target=work, args=(float(value),)) for value in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    assert replays(step) >= 240 - 8


@pytest.mark.parametrize(
    "options",
    [
        {"max_graphs": 0},
        {"max_bytes": 1.5},
        {"static": ["y"]},
        {"static": 3},
        {"key": 3},
        {"key": lambda: 3},
        {"buckets": Bucket([8], {"x": (0, 0)}), "data": "x"},
        {"borrow": "yes"},
        {"data": ["y"]},
        {"data": "x", "static": "x"},
        {"verify": 1},
        {"verify_bytes": -1},
        {"max_graph": 3},
        {"late_captures": None},
        {"buckets": [8, 16]},
        {"buckets": Bucket([8], {"y": (0, 0)})},
        {"buckets": Bucket([8], {"x": (0, 0)}), "static": "x"},
    ],
)
def test_wrong_options_are_refused_when_wrapping(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        graphed(lambda x: x, **options)


def test_graphed_loads_neither_transformers_nor_triton():
    run = run_code("""
        import sys, torch
        from graphsafe import graphed
        step = graphed(lambda x: x * 2)
        for _ in range(3):
            step(torch.ones(1))
        print(step.stats().replays, [name for name in ("transformers", "triton") if name in sys.modules])
    """)
    assert run.stdout.strip() == "2 []", run.stderr


def test_what_existed_before_the_call_comes_back_as_the_same_object(device):
    weight, items = torch.ones(2, device=device), [1]

    @graphed(strict=True)
    def step(options, first, second):
        options.shift.add_(weight)
        return options, first, weight, items, first is second, options.shift is weight

    for shared, own in [(False, False)] * 3 + [(True, False)] * 3 + [(False, True)] * 3:
        options, first = Options(1.0, weight if own else weight.clone()), [2]
        found = step(options, first, first if shared else [2])
        assert all(map(operator.is_, found, (options, first, weight, items, shared, own)))
    assert replays(step) == 6


def test_attributes_of_tensor_arguments_are_guarded(device):
    def function(x):
        return x * getattr(x, "scale", 1)

    step, x = graphed(function), torch.ones(2, device=device)
    settle(step, function, x)
    for x.scale in (2, 3):
        settle(step, function, x)


def test_torchs_own_fast_paths_give_the_same_bits(device):
    model = torch.nn.MultiheadAttention(32, 4, batch_first=True).to(device).eval()
    x = torch.randn(3, 5, 32, device=device)
    settle(graphed(model), model, x, x, x)


def test_a_copy_has_its_own_module_and_graphs():
    step, x = graphed(torch.nn.Linear(2, 2), max_graphs=3), torch.ones(2)
    settle(step, step.__wrapped__, x)
    twin = copy.deepcopy(step)
    twin.__wrapped__.bias.add_(1)
    settle(twin, twin.__wrapped__, x)
    assert not torch.equal(twin(x), step(x))


def _tagged(x):
    x.tag = 5
    return x


AFTER_A_LONG_RUN = {
    "shape": lambda a, b: ((a[:1], b[:1], 2), {}),
    "strides": lambda a, b: ((a.T, b, 2), {}),
    "dtype": lambda a, b: ((a.double(), b, 2), {}),
    "negated view": lambda a, b: ((torch._neg_view(a), b, 2), {}),
    "same tensor": lambda a, b: ((a, a, 2), {}),
    "overlap": lambda a, b: ((a, a.view(3, 3), 2), {}),
    "value": lambda a, b: ((a, b, 3), {}),
    "equal value": lambda a, b: ((a, b, 2.0), {}),
    "keyword": lambda a, b: ((a, b), {"other": 2}),
    "attribute": lambda a, b: ((_tagged(a), b, 2), {}),
}


@pytest.mark.parametrize("change", AFTER_A_LONG_RUN)
def test_a_long_run_of_like_calls_hides_no_difference(device, change):
    def function(a, b, scale=1, other=0):
        return (a.add_(1) * b).long() * scale + other + getattr(a, "tag", 0)

    step = graphed(function)
    for make in [lambda a, b: ((a, b, 2), {})] * 12 + [AFTER_A_LONG_RUN[change]]:
        took_shortcut, values = step._router.shortcut is not None, torch.randn(2, 3, 3, device=device) * 9
        (ours, named), (theirs, _) = (make(*(it.clone() for it in values)) for _ in range(2))
        assert_same(step(*ours, **named), function(*theirs, **named))
    assert (took_shortcut, replays(step)) == (True, 11)
