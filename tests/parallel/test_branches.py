"""Plans for real functions, on both back ends."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import Hidden, assert_same, replays, settle
from support.plans import overlapping, schedules, spoil_plans, without_waits_between_streams
from support.process import run_code

from graphsafe import InputError, declare_operator, eager, graphed
from graphsafe.runtime.parallel import planner, schedule


def three_branches(x):
    return torch.stack([x.sin().exp(), x.cos().abs(), x.tanh().neg()]).sum(0)


def planned(function, *args, streams=4):
    step = graphed(function, streams=streams, strict=True)
    settle(step, function, *args)
    return step


def overlaps_in(function, device):
    return overlapping(planned(function, torch.randn(8, 8, device=device)))


@pytest.mark.parametrize(("allowed", "used"), [(1, 1), (2, 2), (3, 3), (64, 3)])
def test_branches_get_as_many_streams_as_they_can_use(device, allowed, used):
    step = planned(three_branches, torch.randn(8, device=device), streams=allowed)
    assert (step.stats().streams, step.stats().captures) == (used, 1)


def test_a_chain_gets_one_stream(device):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
    step = planned(model.to(device).eval(), torch.randn(1, 3, 8, 8, device=device))
    assert (step.stats().streams, "nothing in it can overlap" in step.explain()) == (1, True)


@pytest.mark.parametrize(
    ("one", "other", "together"),
    [
        (lambda it: it[:4], lambda it: it[4:], True),
        (lambda it: it[:, :4], lambda it: it[:, 4:], True),
        (lambda it: it.T[::2], lambda it: it[:, 1::2], True),
        (lambda it: it[:5], lambda it: it[4:], False),
        (lambda it: it[:, 0], lambda it: it.flatten()[56:], False),
        (lambda it: it[7], lambda it: it.view(torch.float16)[7, 15:], False),
    ],
)
def test_slices_of_one_buffer_run_together_only_if_they_are_disjoint(device, one, other, together):
    def function(x):
        y = x.clone()
        one(y).sin_()
        other(y).cos_()
        return y

    assert (("cos_", "sin_") in overlaps_in(function, device)) == together


def test_arguments_that_alias_each_other_get_a_plan_of_their_own(device):
    def function(a, b):
        a.sin_()
        return b.cos()

    step = graphed(function, streams=4, strict=True)
    for start, streams in [(4, 2), (3, 1)]:
        for _ in range(12):
            ours = torch.randn(8, device=device)
            theirs = ours.clone()
            assert_same(*(run(x[:4], x[start : start + 4]) for run, x in ((step, ours), (function, theirs))))
        assert step._router.cache.latest.graph.streams == streams
    assert replays(step) == 22


def test_two_storages_over_one_memory_are_ordered(device):
    state = torch.zeros(8, 8, device=device)
    twin = torch.from_dlpack(state)

    def function(x):
        state.copy_(x)
        return twin.cos(), x.sin()

    assert overlaps_in(function, device) == {("copy_", "sin"), ("cos", "sin")}


def test_statistics_that_a_norm_writes_without_saying_so_are_ordered(device):
    mean, variance = torch.zeros(8, device=device), torch.ones(8, device=device)

    def function(x):
        torch.batch_norm_update_stats(x, mean, variance, 1.0)
        return mean.cos(), x.sin()

    found = overlaps_in(function, device)
    assert ("cos", "sin") in found
    assert ("batch_norm_update_stats", "cos") not in found


@pytest.mark.parametrize("own_generator", [False, True])
def test_draws_keep_their_order(device, own_generator):
    generator = torch.Generator(device) if own_generator else None

    def function(x):
        first = torch.rand(8, device=device, generator=generator)
        return first * x.sin(), torch.randn(8, device=device, generator=generator) * x.cos()

    def history(run):
        (generator or torch).manual_seed(1)
        return [run(torch.full((8,), float(it), device=device)) for it in range(30)]

    for streams in ("auto", 4):
        step = graphed(function, streams=streams, strict=True)
        assert_same(history(step), history(function))
        assert replays(step) == 29
    assert ("cos", "rand") in overlapping(step)
    assert ("rand", "randn") not in overlapping(step)


def test_attention_without_dropout_is_no_draw(device):
    def function(x):
        one, other = x.view(1, 1, 8, 8), x.view(1, 2, 4, 8)
        return [torch.nn.functional.scaled_dot_product_attention(it, it, it) for it in (one, other)]

    assert planned(function, torch.randn(8, 8, device=device)).stats().streams == 2


@eager
def section(x):
    return x + 1


@pytest.mark.parametrize(
    "middle",
    [
        section,
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: torch.as_strided_copy(x.clone()[:4], (8, 8), (8, 1)),
        lambda x: x.cpu().add(1).to(x.device) if x.is_cuda else section(x),
    ],
)
def test_nothing_crosses_a_barrier(device, middle):
    def function(x):
        before = x.sin(), x.cos()
        between = middle(x)
        return before, between, x.exp(), x.tanh()

    found = overlaps_in(function, device)
    assert {("cos", "sin"), ("exp", "tanh")} <= found
    assert not {("exp", "sin"), ("cos", "exp"), ("sin", "tanh"), ("cos", "tanh")} & found


def test_a_collective_is_a_barrier(device, tmp_path):
    code = """
        import sys, torch, torch.distributed as dist
        from support.graphs import Hidden, settle
        from support.plans import overlapping
        from graphsafe import graphed

        device = sys.argv[2]
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, f"file://{sys.argv[1]}", rank=0, world_size=1)

        def function(x):
            a, b = x.sin(), x.cos()
            dist.all_reduce(b, dist.ReduceOp.AVG if b.is_cuda else dist.ReduceOp.SUM)
            return a, b.exp(), x.tanh()

        step = graphed(function, streams=4, strict=True)
        with torch.no_grad():
            settle(step, function, torch.randn(8, device=device))
        found = overlapping(step)
        assert ("exp", "tanh") in found and found <= {("cos", "sin"), ("exp", "tanh")}, found
        step.clear()
        dist.destroy_process_group()
    """
    run = run_code(code, tmp_path / "store", device)
    assert run.returncode == 0, run.stderr


HIDDEN = {}


@torch.library.custom_op("test_branches::pure", mutates_args=())
def pure(x: torch.Tensor) -> torch.Tensor:
    return x.sin() * 2


@torch.library.custom_op("test_branches::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("test_branches::peek", mutates_args=())
def peek(x: torch.Tensor) -> torch.Tensor:
    return x + HIDDEN["state"]


@torch.library.custom_op("test_branches::raw", mutates_args=())
def raw(x: torch.Tensor) -> torch.Tensor:
    return x + bool(x.data_ptr())


@torch.library.custom_op("test_branches::declared", mutates_args=())
def declared(x: torch.Tensor) -> torch.Tensor:
    return x + bool(x.data_ptr())


@torch.library.custom_op("test_branches::lying", mutates_args=())
def lying(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(1) + 1


@torch.library.custom_op("test_branches::aliasing", mutates_args=())
def aliasing(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(0).set_(x.untyped_storage()) + 1


declare_operator(declared)
LIBRARY = torch.library.Library("test_branches", "FRAGMENT")
LIBRARY.define("selecting(Tensor x, *, Device device) -> Tensor")
LIBRARY.impl("selecting", lambda x, device: x + 1, "BackendSelect")


def selecting(x):
    return torch.ops.test_branches.selecting(x, device=x.device)


@pytest.mark.parametrize(
    ("operator", "overlaps"),
    [(pure, True), (declared, True), (raw, False), (lying, False), (aliasing, False), (selecting, False)],
)
def test_a_custom_operator_overlaps_others_only_if_it_is_seen_through_or_declared(device, operator, overlaps):
    assert bool(overlaps_in(lambda x: (operator(x), x.cos()), device)) == overlaps


def test_a_custom_operator_is_ordered_by_the_writes_in_its_schema(device):
    def function(x):
        y = x.clone()
        before = y.sin()
        bump(y)
        return before, y.cos(), x.exp()

    assert overlaps_in(function, device) == {
        ("clone", "exp"),
        ("exp", "sin"),
        ("bump", "exp"),
        ("cos", "exp"),
    }


def test_a_custom_operator_with_hidden_state_is_a_barrier(device, monkeypatch):
    state = HIDDEN["state"] = torch.zeros(1 << 20, device=device)

    def function(x):
        state.copy_(x.sin().cos().exp())
        return peek(x)

    def mistakes():
        step = graphed(function, streams=4, strict=True)
        inputs = (torch.randn_like(state) for _ in range(20))
        wrong = sum(not torch.equal(step(x), function(x)) for x in inputs)
        assert replays(step) == 19
        return wrong

    assert not mistakes()
    monkeypatch.setattr("graphsafe.runtime.parallel.inspection.is_foreign", lambda operator: False)
    assert mistakes()


@pytest.mark.parametrize(
    ("operator", "early_reads", "named"),
    [(len, (), "torch.library"), (pure, ["weight"], "'weight'"), (pure, 3, "names")],
)
def test_a_bad_declaration_is_refused(operator, early_reads, named):
    with pytest.raises(InputError, match=named):
        declare_operator(operator, early_reads=early_reads)


@pytest.mark.parametrize("streams", [0, -1, 65, True, 2.0, "4", "Auto", None, [2]])
def test_a_bad_number_of_streams_is_refused(streams):
    with pytest.raises(InputError, match=r"streams.*auto.*1 to 64"):
        graphed(three_branches, streams=streams)


def test_a_missing_edge_is_rejected_and_gives_a_wrong_answer_if_it_is_not(device, monkeypatch):
    state = torch.zeros(1 << 18, device=device)

    def function(x):
        state.copy_(x).sin_().cos_().exp_()
        return state.neg(), state.abs()

    def mistakes(step):
        inputs = (torch.randn_like(state) for _ in range(20))
        wrong = sum(not all(map(torch.equal, step(x), function(x))) for x in inputs)
        assert (replays(step), step.stats().fallbacks) == (19, ())
        return wrong, step.stats().streams

    with monkeypatch.context() as patch:
        spoil_plans(patch, without_waits_between_streams)
        assert mistakes(step := graphed(function, streams=4)) == (0, 1)
        assert "the checker rejected its plan: two tasks race" in step.explain()
    assert mistakes(graphed(function, streams=4)) == (0, 2)
    spoil_plans(monkeypatch, without_waits_between_streams, checked=False)
    assert mistakes(graphed(function, streams=4))[0]


def test_a_planner_that_fails_leaves_the_serial_graph(device, monkeypatch):
    x = torch.randn(8, device=device)
    with monkeypatch.context() as patch:
        patch.setattr(planner, "make_plan", lambda *args: 1 / 0)
        step = planned(three_branches, x)
    assert (step.stats().streams, "planning failed: division by zero" in step.explain()) == (1, True)
    assert planned(three_branches, x).stats().streams == 3


def test_regular_joins_cut_a_long_segment_into_stretches(device, monkeypatch):
    monkeypatch.setattr(schedule, "_STRETCH", 3)
    found = overlaps_in(lambda x: (x.sin(), x.cos(), x.neg(), x.exp(), x.tanh()), device)
    assert found == {("cos", "sin"), ("exp", "tanh")}


def test_a_declared_operator_keeps_its_draws_in_order(device):
    @torch.library.custom_op(f"test_branches::noise_on_{device}", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    def function(x):
        return noise(x), noise(x), torch.rand_like(x)

    def history(run):
        torch.manual_seed(1)
        return [run(torch.ones(8, device=device)) for _ in range(20)]

    declare_operator(noise)
    assert_same(history(step := graphed(function, streams=4, strict=True)), history(function))
    assert replays(step) == 19


def test_one_stream_loads_none_of_this(device):
    code = """
        import sys, torch
        from graphsafe import graphed

        step = graphed(lambda x: x.sin() + x.cos(), streams=1)
        for _ in range(3):
            step(torch.ones(3, device=sys.argv[1]))
        assert step.stats().replays == 2 and step.explain()
        assert not [name for name in sys.modules if name.startswith("graphsafe.runtime.parallel")]
    """
    run = run_code(code, device)
    assert run.returncode == 0, run.stderr


def test_a_cpu_keeps_the_programs_order_unless_it_is_given_a_number():
    calls = []
    hidden = Hidden(calls)

    @torch.library.custom_op("test_branches::note", mutates_args=())
    def note(x: torch.Tensor, name: int) -> torch.Tensor:
        hidden.value.append(name)
        return x.clone()

    def orders(streams):
        step = graphed(
            lambda x: [torch.ops.test_branches.note(x, it) for it in range(3)], streams=streams, strict=True
        )
        calls.clear()
        for _ in range(60):
            step(torch.ones(2))
        assert schedules(step)[0].plan.streams == 3
        return [tuple(calls[at : at + 3]) for at in range(0, len(calls), 3)]

    assert set(orders("auto")) == {(0, 1, 2)}
    assert len(set(orders(3))) == 6
    assert orders(3) == orders(3)


VIEWS = [
    lambda it: it[:4, :4],
    lambda it: it[4:, :4],
    lambda it: it[:4, 4:],
    lambda it: it[2:6, 3:7].T,
    lambda it: it[::2, 1::2],
    lambda it: it.view(4, 16)[:, 12:],
]
STEPS = [
    lambda target, a, b, pool: target.copy_(a + b),
    lambda target, a, b, pool: target.mul_(0.5),
    lambda target, a, b, pool: target.add_((a @ b).sin()),
    lambda target, a, b, pool: target.uniform_(),
    lambda target, a, b, pool: torch.maximum(a.cos(), b.sort().values, out=target),
    lambda target, a, b, pool: pool.append(torch.cat([a, b]).cumsum(0).tanh().repeat(1, 2)),
    lambda target, a, b, pool: pool.append(torch.empty(8, 8, device=a.device).fill_(2)),
    lambda target, a, b, pool: pool.append(torch.randn_like(pool[0])),
    lambda target, a, b, pool: len(pool) > 3 and pool.pop(),
    lambda target, a, b, pool: target.copy_(section(a)),
]
operands = st.tuples(st.integers(0, 7), st.sampled_from(VIEWS))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=60)
@given(
    program=st.lists(
        st.tuples(st.sampled_from(STEPS), operands, operands, operands), min_size=3, max_size=16
    ),
    aliased=st.booleans(),
    streams=st.integers(2, 5),
)
def test_random_programs_equal_eager(device, program, aliased, streams):
    def history(wrap):
        torch.manual_seed(3)
        state, seen = torch.randn(8, 8, device=device), []

        @wrap
        def function(x, y):
            pool = [x, y, state]
            for step, *places in program:
                step(*(view(pool[at % len(pool)]) for at, view in places), pool)
            return pool[3:]

        for _ in range(7):
            both = torch.randn(16, 8, device=device)
            seen.append((function(both[:8], both[3:11] if aliased else both[8:]), both, state.clone()))
        return seen, function

    found, step = history(graphed(streams=streams, strict=True))
    assert_same(found, history(lambda function: function)[0])
    assert replays(step) == 6
    assert not any(it.was_refused for it in schedules(step)), step.explain()
