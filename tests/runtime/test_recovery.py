"""Captures that fail. The call still does its work once, and the process is left as it was found."""

import gc
import inspect
import itertools
import sys

import pytest
import torch
from support.graphs import Hidden, assert_same, blamed, replays, settle
from support.process import run_code

from graphsafe import HazardError, eager, graphed
from graphsafe.runtime import private

TROUBLE = Hidden(False)


def troubled():
    return TROUBLE.value


@pytest.fixture
def make_trouble(monkeypatch):
    return lambda: monkeypatch.setattr(TROUBLE, "value", True)


@torch.library.custom_op("graphsafe_test::waits_inside", mutates_args=())
def waits_inside(x: torch.Tensor) -> torch.Tensor:
    """The observer cannot see into an operator, so this one really breaks a CUDA capture."""
    return x * (x.sum().item() * 0 + 1)


def never_joined(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.ones_like(x)
    return x


def assert_cuda_is_healthy(stream):
    assert torch.cuda.current_stream() == stream
    assert not torch.cuda.is_current_stream_capturing()
    torch.randn(4, device="cuda")
    torch.empty(4).pin_memory()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


def check_recovery(device, middle, after_first_call=lambda: None):
    def make():
        state = torch.zeros(4, device=device)

        def function(x):
            state.add_(1)
            x.mul_(2)
            kept = (x * state + torch.rand_like(x))[1:]
            return middle(kept * 2) + kept, kept

        return state, function

    (our_state, ours), (their_state, theirs) = make(), make()
    step, stream = graphed(ours), torch.cuda.current_stream() if device == "cuda" else None
    pairs = []
    for seed in range(5):
        for function in (step, theirs):
            torch.manual_seed(seed)
            x = torch.randn(4, device=device)
            pairs.append((function(x), x, torch.rand(1, device=device)))
        after_first_call()
    assert_same(pairs[::2], pairs[1::2])
    assert_same(our_state, their_state)
    assert gc.isenabled()
    assert gc.get_freeze_count() < 2000
    if device == "cuda":
        assert_cuda_is_healthy(stream)
    settle(graphed(torch.sin), torch.sin, torch.ones(2, device=device))
    return step


@pytest.mark.parametrize(
    ("hazard", "trouble"),
    [
        ("H13", lambda x: x.cos()),
        ("H1", lambda x: x + torch.equal(x, x)),
        ("H1", lambda x: x + x.tolist()[0]),
        ("H13", lambda x: x + torch.tensor(2.0, device=x.device)),
    ],
)
def test_a_capture_that_diverges_goes_on_eagerly(device, make_trouble, hazard, trouble):
    step = check_recovery(device, lambda x: trouble(x) if troubled() else x, make_trouble)
    assert (blamed(step)[0], step.stats().captures) == (hazard, 0)
    assert "lambda x: x" in blamed(step)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_segment", [False, True])
def test_a_capture_that_cuda_rejects_goes_on_eagerly(earlier_segment):
    double = eager(lambda x: x * 2) if earlier_segment else torch.neg
    step = check_recovery("cuda", lambda x: waits_inside(double(x + 1) + x.add_(1)))
    assert (blamed(step)[0], step.stats().captures) == ("H6", 0)


@pytest.mark.gpu
def test_a_fork_that_first_appears_in_the_capture_is_survived(make_trouble):
    step = check_recovery("cuda", lambda x: never_joined(x) if troubled() else x, make_trouble)
    assert step.stats().captures == 0


def test_a_capture_that_diverges_after_a_section_goes_on_eagerly(device, make_trouble):
    double = eager(lambda x: x * 2)

    def middle(x):
        dead = x + 1
        y = double(x) + dead
        del dead
        return (y + x.add_(1)).cos() if troubled() else y + x.add_(1)

    assert blamed(check_recovery(device, middle, make_trouble))[0] == "H13"


@pytest.mark.gpu
def test_a_wait_that_first_appears_in_the_capture_is_caught_in_time(make_trouble):
    step = check_recovery("cuda", lambda x: (troubled() and torch.cuda.synchronize()) or x, make_trouble)
    assert blamed(step)[0] == "H1"


@pytest.mark.gpu
def test_a_bare_capture_that_fails_breaks_the_process():
    run = run_code("""
        import torch
        x, stream = torch.ones(4, device="cuda"), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                (x * 2).sum().item()
        except RuntimeError:
            print("stream", torch.cuda.current_stream() == stream)
        torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        print("allocator", torch.cuda.memory_reserved() < 1 << 28)
        try:
            torch.randn(4, device="cuda")
        except RuntimeError:
            print("generator False")
    """)
    print(run.stdout)
    assert "False" in run.stdout, run.stderr


def test_other_graphs_and_kept_results_survive_a_failed_capture(device, make_trouble):
    step = graphed(lambda x: ((x + 1) * 2 + 3) + (x.sum().item() if troubled() else 0))
    healthy, failing = torch.zeros(64, device=device), torch.ones(32, device=device)
    settle(step, step.__wrapped__, healthy)
    step(failing)
    make_trouble()
    kept = step(failing)
    assert step(healthy)[0] == 5
    assert (kept[0], replays(step)) == (39, 3)


def test_a_tensor_that_escapes_is_moved_out_of_the_graph(device):
    hidden = Hidden()

    @graphed
    def step(x):
        hidden.value = x * 2
        return x + 1

    for value in range(4):
        step(torch.full((2,), value, device=device))
        assert hidden.value[0] == 2 * value
    assert blamed(step)[0] == "H19"


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()])
def test_the_users_exception_arrives_unchanged(device, make_trouble, monkeypatch, error):
    state, errors = torch.zeros(1, device=device), iter([error])

    @graphed
    def step(x):
        state.add_(x)
        if troubled():
            raise next(errors)
        return state * 2

    x = torch.ones(1, device=device)
    step(x)
    make_trouble()
    with pytest.raises(type(error)) as raised:
        step(x)
    assert raised.value is error
    assert state == 2
    monkeypatch.undo()
    assert [step(x).item() for _ in range(2)] == [6, 8]
    assert replays(step) == 2
    assert gc.isenabled()


@pytest.mark.gpu
def test_raw_triton_launches_replay_and_are_never_lost(make_trouble):
    import triton
    import triton.language as tl

    @triton.jit
    def bump(x):
        tl.store(x, tl.load(x) + 1)

    def make(after):
        def function(x):
            bump[(1,)](x)
            return after(x)

        return graphed(function)

    plain, broken = make(torch.neg), make(waits_inside)
    diverging = make(lambda x: x.abs() if troubled() else x.neg())
    x = torch.zeros(1, device="cuda")
    assert [plain(x).item() for _ in range(4)] == [-1, -2, -3, -4]
    assert (replays(plain), diverging(x).item()) == (3, -5)
    make_trouble()
    assert (diverging(x).item(), x.item(), broken(x).item()) == (6, 6, 7)
    with pytest.raises(HazardError, match="cannot be redone"):
        broken(x)
    assert (x.item(), broken(x).item()) == (7, 8)
    assert_cuda_is_healthy(torch.cuda.default_stream())


def test_ctrl_c_anywhere_leaves_no_mode_or_hook_behind():
    def interrupt_after(calls):
        def trace(frame, event, arg):
            nonlocal calls
            resumed = (
                frame.f_code.co_flags & inspect.CO_GENERATOR
            )  # Python ignores errors in one that closes.
            if not resumed and (calls := calls - 1) == 0:
                raise KeyboardInterrupt

        return trace

    model, x, callbacks = torch.nn.Linear(2, 2), torch.ones(1, 1, 2), list(gc.callbacks)
    for calls in itertools.count(1, 7):
        step = graphed(model)
        with torch.inference_mode():
            sys.settrace(interrupt_after(calls))
            try:
                step(x), step(x)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            assert (private.mode_depth(), sys.gettrace(), gc.callbacks) == (0, None, callbacks)
            settle(step, model, x)
    assert calls > 500
