"""What only a real graph has: reused memory, workspaces, unseen launches, dependent launch, and time."""

import gc
import threading
from dataclasses import replace

import pytest
import torch
from support.graphs import assert_same, replays, settle
from support.plans import overlapping, schedules, spoil_plans
from support.process import run_code
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphsafe import declare_operator, eager, graphed
from graphsafe.bench.streams import Programs
from graphsafe.runtime.parallel import branching, budget, driver
from graphsafe.runtime.parallel.allocations import Allocations
from graphsafe.runtime.parallel.survey import Survey

pytestmark = pytest.mark.gpu
MICROSECOND = 2000  # In cycles of the device, roughly.


@torch.library.custom_op("test_on_cuda::slowly", mutates_args=())
def slowly(x: torch.Tensor) -> torch.Tensor:
    """Its input, by way of a temporary in which that lingers."""
    result, temporary = torch.empty_like(x), x.clone()
    torch.cuda._sleep(100 * MICROSECOND)
    return result.copy_(temporary)


declare_operator(slowly)


def two_slow_branches(x):
    one, other = x.sin(), x.cos()
    return slowly(one), slowly(other), one, other


def mistakes(function, like, calls=30, **options):
    step, wrong = graphed(function, **{"streams": 4, "strict": True, **options}), 0
    for _ in range(calls):
        x = torch.randn_like(like)
        wrong += not all(map(torch.equal, step(x), function(x)))
    assert replays(step) == calls - 1
    return wrong, step


def instances():
    gc.collect()
    return sum(type(it) is driver.Instance for it in gc.get_objects())


def vector():
    return torch.randn(1024, device="cuda")


def test_temporaries_inside_operators_are_kept_apart(monkeypatch):
    wrong, step = mistakes(two_slow_branches, vector())
    assert (wrong, ("slowly", "slowly") in overlapping(step)) == (0, True)
    monkeypatch.setattr(Allocations, "hidden", lambda *args: ([], []))
    assert mistakes(two_slow_branches, vector())[0]


def test_memory_that_is_reused_early_orders_its_users(monkeypatch):
    monkeypatch.setattr(budget, "_LIMIT", 0)
    wrong, step = mistakes(two_slow_branches, vector())
    assert (wrong, ("slowly", "slowly") in overlapping(step)) == (0, False)


def test_only_the_products_that_use_the_cublas_workspace_take_turns(monkeypatch):
    weights = torch.randn(4, 512, 16384, device="cuda", dtype=torch.bfloat16)

    def products(x):
        return [torch.nn.functional.linear(x, it[:, : x.shape[1]]) for it in weights]

    short, long = (torch.randn(1, width, device="cuda", dtype=torch.bfloat16) for width in (64, 16384))
    wrong, step = mistakes(products, short)
    assert (wrong, step.stats().streams) == (0, 4)
    assert mistakes(products, long, 200)[0] == 0
    monkeypatch.setattr(branching, "_with_workspaces", lambda unit, _: unit.task)
    assert mistakes(products, long, 200)[0]


def test_a_workspace_does_not_order_those_who_had_its_memory_before_it():
    layer = torch.nn.Linear(1 << 18, 8, device="cuda")

    def function(x):
        x = torch.stack([x.sin().exp(), x.cos().abs()]).sum(0)
        return [layer(x.tanh().neg()[None])]

    wrong, step = mistakes(function, torch.randn(1 << 18, device="cuda"))
    assert (wrong, ("cos", "sin") in overlapping(step)) == (0, True)


def test_expandable_segments_get_the_same_plan():
    code = """
        import torch
        from graphsafe import graphed

        def function(x):
            return [x.T.sort().values, x.cumsum(0).T.sort().values]

        step = graphed(function, streams=4, strict=True)
        for x in torch.randn(50, 64, 8192, device="cuda"):
            assert all(map(torch.equal, step(x), function(x)))
        assert (step.stats().replays, step.stats().streams) == (49, 2), step.explain()
    """
    run = run_code(code, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert run.returncode == 0, run.stderr


def raw_copies():
    import triton
    import triton.language as tl
    from cuda.bindings.driver import cuMemcpyDtoDAsync

    @triton.jit
    def copy(target, source):
        tl.store(target + tl.arange(0, 1024), tl.load(source + tl.arange(0, 1024)))

    source, target = vector(), vector()
    addresses = target.data_ptr(), source.data_ptr()
    launches = {
        "triton": lambda: copy[(1,)](target, source),
        "driver": lambda: cuMemcpyDtoDAsync(*addresses, 4096, torch.cuda.current_stream().cuda_stream),
    }
    return source, target, launches


@pytest.mark.parametrize("kind", ["triton", "driver"])
def test_a_raw_launch_is_a_barrier_even_if_python_shows_nothing_of_it(kind, monkeypatch):
    source, target, launches = raw_copies()
    launch = launches[kind]

    def function(x):
        source.copy_(slowly(x))
        other = x.sin()
        launch()
        return target.exp(), x.cos(), other

    wrong, step = mistakes(function, source)
    assert wrong == 0
    assert overlapping(step) == {("sin", "slowly"), ("copy_", "sin"), ("cos", "exp")}
    monkeypatch.setattr(branching, "_with_workspaces", lambda unit, _: unit.task._replace(barrier=""))
    assert mistakes(function, source)[0]


def test_a_launch_that_python_shows_nothing_of_makes_its_operator_a_barrier(monkeypatch):
    source, target, launches = raw_copies()

    @torch.library.custom_op("test_on_cuda::hiding", mutates_args=())
    def hiding(x: torch.Tensor) -> torch.Tensor:
        launches["driver"]()
        return x.neg()

    def function(x):
        source.copy_(slowly(x))
        return hiding(x), target.exp()

    assert not mistakes(function, source)[0]
    monkeypatch.setattr(Survey, "_launched", lambda self: None)
    assert mistakes(function, source)[0]


def test_streams_that_the_function_forks_keep_their_edges():
    side = torch.cuda.Stream()

    def function(x):
        main, a, b = torch.cuda.current_stream(), x.sin(), x.cos()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            left = slowly(a)
        right = b * 2
        main.wait_stream(side)
        return left.exp(), right.tanh()

    wrong, step = mistakes(function, vector())
    assert (wrong, overlapping(step)) == (0, {("cos", "sin"), ("exp", "tanh")})


def test_a_dependent_launch_never_reads_early_what_is_still_being_written():
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs dependent launch")

    @triton.jit
    def write_late(out, x):
        gdc_launch_dependents()
        value = tl.load(x + tl.arange(0, 1024))
        delay = value
        for _ in range(2000):
            delay = tl.sin(delay)
        tl.store(out + tl.arange(0, 1024), value + delay)

    @triton.jit
    def read_early(out, x):
        value = tl.load(x + tl.arange(0, 1024), volatile=True)
        gdc_wait()
        tl.store(out + tl.arange(0, 1024), value)

    def operator(name, kernel, early_reads, **launch):
        def run(x: torch.Tensor) -> torch.Tensor:
            kernel[(1,)](out := torch.empty_like(x), x, **launch)
            return out

        made = torch.library.custom_op(f"test_on_cuda::{name}", run, mutates_args=())
        declare_operator(made, early_reads=early_reads)
        return made

    write = operator("write", write_late, ())

    def mistakes_with(read):
        def function(x):
            written = write(x)
            ordinary = x.cos()  # In the serial graph, this lies between the two.
            return read(written), ordinary

        return mistakes(function, vector())[0]

    assert not mistakes_with(operator("honest", read_early, ["x"], launch_pdl=True))
    assert mistakes_with(operator("silent", read_early, (), launch_pdl=True))


@pytest.mark.parametrize(
    "failing", ["frontier", "parameters_of", "replace_edges", "Instance", "remove_nodes"]
)
@pytest.mark.parametrize("streams", ["auto", 4])
def test_a_failure_at_any_stage_leaves_the_serial_graph_and_nothing_else(monkeypatch, failing, streams):
    weight, real = torch.randn(1024, 1024, device="cuda"), getattr(driver, failing)

    def function(x):
        return (x[None] @ weight).sin(), x.cos() * 2

    def fail(*args):
        real(*args)
        raise RuntimeError("refused")

    before = instances()
    with monkeypatch.context() as patch:
        patch.setattr(driver, failing, fail)
        wrong, step = mistakes(function, vector(), streams=streams)
    assert (wrong, step.stats().streams, "planning failed: refused" in step.explain()) == (0, 1, True)
    assert not torch._C._cuda_isHistoryEnabled()
    assert instances() == before
    wrong, step = mistakes(function, vector())
    assert (wrong, step.stats().streams) == (0, 2)


def test_edges_that_cuda_refuses_leave_the_serial_graph(monkeypatch):
    spoil_plans(monkeypatch, lambda plan: replace(plan, after=((1,), (0,), *plan.after[2:])), checked=False)
    wrong, step = mistakes(two_slow_branches, vector())
    assert (wrong, step.stats().streams, "failed with status" in step.explain()) == (0, 1, True)


def test_edges_that_the_driver_gets_wrong_leave_the_serial_graph(monkeypatch):
    def function(x):
        late = slowly(x)
        return late.sin(), late.cos()

    batches = iter([lambda old: [old], lambda new: [new[:-1]]])
    monkeypatch.setattr(driver, "_batches", lambda edges: next(batches)(edges))
    wrong, step = mistakes(function, vector())
    assert (wrong, step.stats().streams, "other edges" in step.explain()) == (0, 1, True)


def test_a_capture_that_runs_out_of_memory_is_tried_again_on_one_stream(monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(branching.BranchingRecording, "run", fail)
    step, x = graphed(two_slow_branches, streams=4, strict=True), vector()
    for _ in range(5):
        assert_same(step(x), two_slow_branches(x))
    assert (replays(step), step.stats().streams, "ran out of memory" in step.explain()) == (3, 1, True)
    assert not torch._C._cuda_isHistoryEnabled()


def test_the_users_own_memory_history_is_left_alone():
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python")
    try:
        marker = torch.empty(12345, dtype=torch.uint8, device="cuda")
        wrong, step = mistakes(two_slow_branches, vector())
        assert marker.nbytes in [it["size"] for it in torch.cuda.memory._snapshot()["device_traces"][0]]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert (wrong, step.stats().streams, "recorded by others" in step.explain()) == (0, 1, True)


def test_another_thread_may_allocate_during_the_capture_and_replay_afterwards():
    stop, results = threading.Event(), []

    def allocate():
        while not stop.wait(1e-4):
            torch.empty(1024, device="cuda")

    def function(x):
        return [it for _ in range(10) for it in two_slow_branches(x)]

    (thread := threading.Thread(target=allocate)).start()
    try:
        wrong, step = mistakes(function, x := vector())
    finally:
        stop.set()
        thread.join()
    assert (wrong, step.stats().streams) == (0, 4)
    (thread := threading.Thread(target=lambda: results.append(torch.no_grad()(step)(x)))).start()
    thread.join()
    assert_same(results, [function(x)])
    assert replays(step) == 30


@pytest.mark.parametrize("slowed", ["serial", "parallel"])
def test_auto_keeps_the_faster_graph_and_spends_no_call_on_it(monkeypatch, slowed):
    made, launch, count = [], driver.Instance.try_launch, torch.zeros((), device="cuda")

    class Instance(driver.Instance):
        def __init__(self, *args):
            super().__init__(*args)
            self.name = "parallel" if made else "serial"
            made.append(self.name)

        def try_launch(self, stream):
            launched.append(self.name)
            torch.cuda._sleep(20_000 * MICROSECOND * (self.name == slowed))
            return launch(self, stream)

    monkeypatch.setattr(driver, "Instance", Instance)
    step, launched, x = graphed(lambda x: (count.add_(1), x.sin())[1], strict=True), [], vector()
    for _ in range(30):
        assert_same(step(x), x.sin())
    assert (count.item(), step.stats().captures, launched.count(slowed)) == (30, 1, 8)
    assert slowed not in launched[16:]
    assert step.stats().streams == (2 if slowed == "serial" else 1)
    assert ("times as fast as one stream" in step.explain()) == (slowed == "serial")
    gc.collect()
    assert [it.name for it in gc.get_objects() if type(it) is Instance] == [launched[-1]]


def test_an_explicit_number_uses_its_plan_from_the_start(monkeypatch):
    step, x = graphed(two_slow_branches, streams=2), vector()
    settle(step, two_slow_branches, x)
    monkeypatch.setattr("graphsafe.runtime.parallel.trial.timing_event", None)
    for _ in range(30):
        step(x)
    assert (step.stats().streams, schedules(step)[0].verdict) == (2, "as asked")


def pool_bytes(function, x, streams):
    step = graphed(function, streams=streams, strict=True)
    settle(step, function, x)
    return step.stats().bytes - x.nbytes, step.stats().streams


@pytest.mark.parametrize("kibibytes", [4, 300, 1024, 1500, 4200, 7000, 16384, 40000])
@pytest.mark.parametrize("multiplies", [False, True])
def test_a_deep_model_takes_at_most_half_as_much_memory_again(kibibytes, multiplies, monkeypatch):
    weight, x = torch.randn(256, 256, device="cuda") / 16, torch.randn(kibibytes, 256, device="cuda")

    def function(x):
        for _ in range(24):
            ends = [((x @ weight if multiplies else x + it).sin() * 2).tanh() for it in range(4)]
            x = torch.cat([it[:, :64] for it in ends], 1)
        return x

    (serial, _), (parallel, streams) = pool_bytes(function, x, 1), pool_bytes(function, x, 4)
    print(f"{serial / 2**20:.0f} MiB serial, {parallel / serial:.2f} times that on {streams} streams")
    assert parallel <= 1.5 * serial
    assert streams > 1
    if kibibytes == 16384:
        monkeypatch.setattr(budget, "_LIMIT", 1000)
        assert pool_bytes(function, x, 4)[0] > 1.5 * serial


def test_many_segments_do_not_raise_the_limit_on_memory():
    weight, x = torch.randn(256, 256, device="cuda") / 16, torch.randn(16384, 256, device="cuda")
    section = eager(lambda: None)

    def function(x):
        for _ in range(12):
            x = torch.cat([((x @ weight).sin() * it).tanh().abs()[:, :64].clone() for it in range(4)], 1)
            section()
        return x

    (serial, _), (parallel, streams) = pool_bytes(function, x, 1), pool_bytes(function, x, 4)
    assert (parallel <= 1.5 * serial, streams > 1) == (True, True), (serial, parallel)


@pytest.fixture
def repeatable_attention():
    """Past 64 keys, cuDNN's attention for one query differs from run to run, even eagerly."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


@pytest.mark.usefixtures("repeatable_attention")
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", ["inception", "qwen3-0.6b", "llama-3.2-1b", "whisper", "bert", "resnet"])
def test_a_thousand_replays_give_the_serial_graphs_bits(name, batch):
    if name == "inception":
        pytest.importorskip("torchvision")
    make = Programs(torch.device("cuda"), torch.bfloat16, batch).maker(name)
    programs, differs, changes, last = [make(), make()], 0, 0, 0
    steps = [
        graphed(it.function, streams=count, strict=True) for it, count in zip(programs, (1, 4), strict=True)
    ]
    for call in range(1001):
        if call % programs[0].most_calls == 0:
            for program in programs:
                program.rewind()
        x = programs[0].new_input()
        serial, parallel = (step(x) for step in steps)
        differs, changes, last = (
            differs + (serial != parallel).any(),
            changes + (serial != last).any(),
            serial,
        )
        if programs[0].state and call % 25 == 0:
            differs = differs + (torch.stack(programs[0].state) != torch.stack(programs[1].state)).any()
    assert (differs.item(), changes.item(), replays(steps[1])) == (0, 1001, 1000)
    assert steps[1].stats().streams > 1
    print(f"{steps[1].stats().bytes / steps[0].stats().bytes:.2f} times the serial graph's memory")
    assert steps[1].stats().bytes <= 1.5 * steps[0].stats().bytes
