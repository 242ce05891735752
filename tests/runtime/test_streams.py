"""Functions that use CUDA streams, or native code, of their own."""

import threading
from collections import defaultdict

import pytest
import torch
from support.graphs import assert_same, bare_graph, blamed, replays, settle
from support.process import run_code

from graphsafe import graphed
from graphsafe.runtime import capture_stream
from graphsafe.runtime.source import Location
from graphsafe.runtime.stream_order import Access, StreamOrder


def line(number):
    return Location("model.py", number)


def forked():
    order, event = StreamOrder("home"), object()
    order.record(event, "home")
    assert order.wait(event, "side", line(1)) is None
    return order


def join(order):
    order.record(event := object(), "side")
    order.wait(event, "home", line(9))


def test_the_order_of_streams_finds_races_and_open_forks():
    order = forked()
    assert order.run("side", [Access(0, 0, 8, True), Access(1, 0, 8, False)], line(2)) is None
    assert order.run("home", [Access(0, 8, 16, True), Access(1, 0, 8, False)], line(3)) is None
    race = order.run("home", [Access(0, 4, 8, False)], line(4))
    assert (race.hazard, race.line, "model.py:2" in race.reason) == ("H21", 4, True)
    assert [(it.hazard, it.line) for it in order.unjoined()] == [("H7", 1)]
    join(order)
    assert (order.run("home", [Access(0, 0, 16, True)], line(5)), list(order.unjoined())) == (None, [])
    assert order.run("stranger", [], line(6)).hazard == order.wait(object(), "home", line(7)).hazard == "H7"


def branches(side, *, joins=True, waits_before_use=True):
    def function(x):
        main, doubled = torch.cuda.current_stream(), x * 2
        side.wait_stream(main)  # The fork.
        with torch.cuda.stream(side):
            left = doubled.sin()
        right = doubled.cos() if waits_before_use else left * 0 + 1
        if joins:
            main.wait_stream(side)
        return left + right if joins else right

    return function


@pytest.mark.gpu
def test_a_fork_that_is_joined_replays():
    function = branches(torch.cuda.Stream())
    settle(graphed(function, strict=True), function, torch.randn(1000, device="cuda"))


@pytest.mark.gpu
def test_open_edges_and_races_fall_back_by_name():
    side, earlier = torch.cuda.Stream(), torch.cuda.Event()
    earlier.record(side)
    cases = [
        (branches(side, joins=False), "H7", "The fork."),
        (lambda x: (torch.cuda.current_stream().wait_event(earlier), x + 1)[1], "H7", "wait_event(earlier)"),
        (branches(side, waits_before_use=False), "H21", "left * 0 + 1"),
    ]
    for function, hazard, text in cases:
        step = graphed(function)
        for _ in range(3):
            assert step(torch.ones(4, device="cuda")).shape == (4,)
        assert (blamed(step)[0], text in blamed(step)[1], replays(step)) == (hazard, True, 0)


@pytest.mark.gpu
def test_a_block_is_not_reused_while_another_stream_reads_it():
    side, weight = torch.cuda.Stream(), torch.eye(2048, device="cuda")

    def function(x):
        main, doubled = torch.cuda.current_stream(), x * 2
        side.wait_stream(main)
        with torch.cuda.stream(side):
            left = (weight @ weight @ weight)[0] * 0 + doubled
        del doubled  # With no record_stream, the allocator hands its block to the next line.
        right = x * 5
        main.wait_stream(side)
        return left + right

    x, step = torch.ones(2048, device="cuda"), graphed(function, strict=True)
    assert [step(x)[0].item() for _ in range(4)] == [7] * 4
    assert (replays(step), bare_graph(function, x)(x)[0].item()) == (3, 10)


def native_increment(stream):
    """As an extension would launch it: by address, on a stream of its choice."""
    cupy = pytest.importorskip("cupy")
    kernel = cupy.RawKernel('extern "C" __global__ void bump(float* x) { x[threadIdx.x] += 1; }', "bump")
    kernel.compile()

    def bump(address):
        with cupy.cuda.ExternalStream(stream()):
            kernel((1,), (1,), (address,))

    return bump


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("escapes", [False, True])
def test_native_code_replays_on_the_current_stream_and_falls_back_on_another(escapes):
    bump = native_increment(int if escapes else lambda: torch.cuda.current_stream().cuda_stream)
    count = torch.zeros(1, device="cuda")

    def function(x):
        y = x * 2
        bump(y.data_ptr()), bump(count.data_ptr())
        return y + count

    step = graphed(function)
    assert [step(torch.full((1,), float(at), device="cuda")).item() for at in range(5)] == [2, 5, 8, 11, 14]
    assert replays(step) == (0 if escapes else 4)
    if escapes:
        assert blamed(step) == ("H8", "bump(y.data_ptr()), bump(count.data_ptr())")
        bare = bare_graph(function, torch.ones(1, device="cuda"))
        assert bare(count * 0).item() == bare(count * 0).item()


@pytest.mark.gpu
def test_a_registered_operator_on_a_remembered_stream_falls_back():
    remembered = torch.cuda.current_stream()

    @torch.library.custom_op("graphsafe_test::elsewhere", mutates_args=())
    def elsewhere(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        with torch.cuda.stream(remembered):
            return torch.neg(x, out=out)

    step = graphed(lambda x: elsewhere(x + 1) * 2)
    assert [step(torch.full((1,), float(at), device="cuda")).item() for at in range(4)] == [-2, -4, -6, -8]
    assert blamed(step)[0] == "H8"


@pytest.mark.gpu
def test_an_autotuned_triton_kernel_is_tuned_in_the_first_call_and_then_replays():
    import triton
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=["count"])
    @triton.jit
    def double(x, out, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at, mask=at < count), mask=at < count)

    @graphed(strict=True, verify=True)
    def step(x):
        out = torch.empty_like(x)
        double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
        return out + 1

    for size in (100, 100, 100, 300, 300, 100):
        x = torch.randn(size, device="cuda")
        assert_same(step(x), 2 * x + 1)
    assert replays(step) == 4


def test_another_thread_works_on_the_device_during_captures(device):
    stop, errors = threading.Event(), []

    def busy():
        try:
            size = 0
            while not stop.is_set():
                size = size % 40 + 1
                assert torch.ones(size << 14, device=device).sum().item() == size << 14
        except Exception as error:
            errors.append(error)

    thread, step = threading.Thread(target=busy), graphed(lambda x: x.sin().cos() + 1, strict=True)
    thread.start()
    try:
        for size in range(1, 12):
            settle(step, step.__wrapped__, torch.ones(size, device=device))
    finally:
        stop.set()
        thread.join()
    assert not errors


@pytest.mark.gpu
def test_such_a_thread_breaks_a_bare_capture():
    run = run_code("""
        import threading, torch
        x = torch.ones(4, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            thread = threading.Thread(target=lambda: torch.ones(1 << 26, device="cuda").sum().item())
            thread.start(), thread.join()
            x + 1
    """)
    assert "captur" in run.stderr


@pytest.mark.gpu
def test_a_capture_leaves_no_run_of_ordinary_launches_on_its_stream():
    """In a process of its own, since a profiler changes every launch after it."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("it needs dependent launches")
    code = """
        import torch
        from torch.profiler import ProfilerActivity, profile
        from graphsafe import graphed
        from graphsafe.runtime.capture_stream import CaptureStream

        def kernels_beside_the_callers():
            step, x = graphed(torch.neg, streams=1, strict=True), torch.ones(8, device="cuda")
            with torch.no_grad(), profile(activities=[ProfilerActivity.CUDA]) as run:
                assert all(step(x).sum() == -8 for _ in range(3)) and step.replays == 2
            kernels = [it for it in run.events() if it.device_type == torch.autograd.DeviceType.CUDA]
            kernels.sort(key=lambda it: it.time_range.start)
            return [it.name for it in kernels if it.device_resource_id != kernels[0].device_resource_id]

        print(kernels_beside_the_callers()[-1])
        CaptureStream._rest = lambda _: None
        print(kernels_beside_the_callers()[-1])
    """
    rested, unrested = run_code(code).stdout.splitlines()
    assert rested == "graphsafe_rest"
    assert "FillFunctor" in unrested


@pytest.mark.gpu
def test_captures_work_where_the_empty_kernel_does_not_load(monkeypatch):
    # An older GPU refuses it likewise.
    for_another_gpu = capture_stream._EMPTY_KERNEL.replace(b"7.8", b"8.7").replace(b"sm_90", b"sm_101a")
    monkeypatch.setattr(capture_stream, "_EMPTY_KERNEL", for_another_gpu)
    monkeypatch.setattr(capture_stream, "_idle", idle := defaultdict(list))
    step, x = graphed(torch.neg, strict=True), torch.ones(8, device="cuda")
    assert [step(x * value).sum().item() for value in range(4)] == [0, -8, -16, -24]
    assert replays(step) == 3
    assert [it._empty_kernel for it in idle[x.device]] == [None]
