"""A function whose capture was abandoned goes on on the capture stream, and nobody must notice."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce

import pytest
import torch
from support.graphs import Hidden, blamed, replays

from graphsafe import eager, graphed
from graphsafe.runtime.capture_stream import CaptureStream
from graphsafe.runtime.cuda import CudaRecording

pytestmark = pytest.mark.gpu


def after_a_divergence(rest):
    """The result of `rest`, in a call whose capture it ends."""
    unseen, x = Hidden(), torch.ones(1, device="cuda")
    step = graphed(lambda x: (x.abs(), unseen.value()) if unseen.value else x + 1)
    step(x)
    unseen.value = rest
    _, result = step(x)
    assert blamed(step)[0] == "H13"
    return result


def on_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def on_the_default_stream(work):
    with torch.cuda.stream(torch.cuda.default_stream()):
        work()


def slow_one(identity):
    return reduce(torch.matmul, [identity] * 20)[0, 0]


def in_turns(elsewhere, count, identity):
    """Each side leaves slow work behind, which the other must wait for."""
    count.add_(slow_one(identity))
    elsewhere(lambda: count.mul_(2).mul_(3 * slow_one(identity)))
    return count + 1


def fork_after_a_thread(count, identity):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    on_a_thread(lambda: count.add_(7 * slow_one(identity)))
    side.wait_stream(main)
    with torch.cuda.stream(side):
        seen = count.clone()
    main.wait_stream(side)
    return seen


@cache
def slow_increment():
    import triton
    import triton.language as tl

    @triton.jit
    def increment(count, one, turns):
        value = tl.load(one)
        for _ in range(turns):
            value *= value
        tl.store(count, tl.load(count) + value)

    return increment[(1,)]


def thread_after_a_launch(count, identity):
    slow_increment()(count, identity, 30_000_000)
    on_a_thread(lambda: count.mul_(7))
    return count + 0


PROGRAMS = {
    "section": partial(in_turns, eager(on_a_thread)),
    "thread": partial(in_turns, on_a_thread),
    "default stream": partial(in_turns, on_the_default_stream),
    "fork": fork_after_a_thread,
    "triton": thread_after_a_launch,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_work_on_the_callers_stream_keeps_its_place(name, monkeypatch):
    identity, count = torch.eye(4096, device="cuda"), torch.zeros((), device="cuda")

    def rest():
        return PROGRAMS[name](count.zero_(), identity)

    assert rest().item() == after_a_divergence(rest).item() == 7
    monkeypatch.setattr(CudaRecording, "keep_in_step", lambda _: None)
    assert after_a_divergence(rest).item() != 7
    torch.cuda.synchronize()


def test_a_section_runs_on_the_stream_that_an_eager_call_would_use():
    caller, side, section = torch.cuda.Stream(), torch.cuda.Stream(), eager(torch.cuda.current_stream)

    def rest():
        with torch.cuda.stream(side):
            on_side = section()
        return section(), on_side

    with torch.cuda.stream(caller):
        assert after_a_divergence(rest) == rest() == (caller, side)


def pause(opened, added):
    """The locks come from where no guard looks, so they pass for the call's own."""
    opened.release()
    added.acquire(timeout=60)


def additions_during_another_threads_capture():
    """A section adds once, on its function's stream. The other thread's graph then replays three times."""
    unseen, opened, added = Hidden(), threading.Lock(), threading.Lock()
    opened.acquire(), added.acquire()
    x, count = torch.ones(1, device="cuda"), torch.zeros(1, device="cuda")

    @graphed(streams=1, strict=True)
    def other(x):
        if unseen.value:
            pause(*unseen.value)
        return x + 1

    @torch.no_grad()
    def capture_other():
        other(x)  # A thread's first call is eager.
        unseen.value = opened, added
        other(x)
        unseen.value = None

    @eager
    def add_during_that_capture(stream):
        with ThreadPoolExecutor(1) as pool, torch.cuda.stream(stream):
            capture = pool.submit(capture_other)
            assert opened.acquire(timeout=60)
            count.add_(1), added.release(), capture.result()

    after_a_divergence(lambda: add_during_that_capture(torch.cuda.current_stream()))
    assert ([other(x).item() for _ in range(2)], replays(other)) == ([2, 2], 3)
    return count.item()


def test_a_section_stays_out_of_another_threads_graph(monkeypatch):
    assert additions_during_another_threads_capture() == 1
    monkeypatch.setattr(CaptureStream, "borrow", cache(CaptureStream))
    monkeypatch.setattr(CaptureStream, "give_back", lambda _: None)
    monkeypatch.setattr(CudaRecording, "keep_in_step", lambda _: None)  # It would break that capture instead.
    assert additions_during_another_threads_capture() == 3
