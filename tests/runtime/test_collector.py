"""Finalizers stay out of captures."""

import gc
import time
import weakref

import pytest
import torch
from support.graphs import Hidden, replays, settle
from support.process import run_code

from graphsafe import graphed
from graphsafe.runtime import collector


class Cycle:
    def __init__(self, *held):
        self.me, self.held = self, held


@pytest.fixture
def collections(monkeypatch):
    """The number of full collections, with the test switch off and no capture in the recent past."""
    monkeypatch.delenv("GRAPHSAFE_COLLECT_IN_CAPTURE", raising=False)
    monkeypatch.setattr(collector, "_last_capture", -float("inf"))
    started = []
    gc.disable()
    gc.callbacks.append(lambda phase, info: phase == "start" and started.append(info))
    yield started
    gc.callbacks.pop()
    gc.enable()


def test_a_burst_of_captures_collects_once_and_replays_never_do(device, collections, monkeypatch):
    step = graphed(torch.neg)
    for size in range(1, 11):
        settle(step, torch.neg, torch.ones(size, device=device))
    assert (step.stats().captures, len(collections)) == (10, 1)
    assert not gc.isenabled()  # As it was found.
    monkeypatch.setattr(collector, "gc", None)
    settle(step, torch.neg, torch.ones(1, device=device))


def test_the_switch_collects_in_a_capture_and_older_garbage_is_out_of_reach(device, collections, monkeypatch):
    step, x = graphed(torch.neg), torch.ones(2, device=device)
    settle(step, torch.neg, x[:1])
    step(x)
    garbage = weakref.ref(Cycle())
    monkeypatch.setenv("GRAPHSAFE_COLLECT_IN_CAPTURE", "1")
    step(x)
    assert (len(collections), step.stats().captures) == (2, 2)
    assert garbage() is not None
    gc.collect()
    assert garbage() is None


def test_a_heap_that_the_application_froze_stays_frozen():
    gc.freeze()
    try:
        settle(graphed(torch.neg), torch.neg, torch.ones(1))
        assert gc.get_freeze_count() > 10_000
    finally:
        gc.unfreeze()


@pytest.mark.gpu
def test_a_graph_dropped_inside_a_capture_is_destroyed_after_it():
    hidden, x = Hidden(), torch.ones(2, device="cuda")

    @graphed(strict=True)
    def step(x):
        y = x + 1
        hidden.value = None
        return y * 2

    step(x)
    hidden.value = graphed(torch.neg)
    settle(hidden.value, torch.neg, x)
    assert [step(x)[0].item() for _ in range(2)] == [4, 4]
    assert replays(step) == 2


PENDING_ENGINE = """
    import gc, os, sys, torch
    from graphsafe import LLM
    from support.models import greedy, random_prompts, tokens_of

    def run_engine():
        llm = LLM(sys.argv[1], device="cuda", kv_cache_tokens=1024)
        tokens = tokens_of(llm.generate(random_prompts(5, 30), greedy()))
        stats = llm.stats()
        assert stats.replayed_steps == stats.steps and not stats.graphs.fallbacks, stats
        return llm, tokens

    def abandon(llm):
        graph, stream, pinned = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.ones(4).pin_memory()
        x = pinned.to("cuda", non_blocking=True)
        with torch.cuda.graph(graph, stream=stream):
            x.add_(1)
        cycle = [llm, graph, stream, pinned]
        cycle.append(cycle)

    os.environ["GRAPHSAFE_COLLECT_IN_CAPTURE"] = "1"
    gc.disable()
    llm, first = run_engine()
    abandon(llm)
    del llm
    if sys.argv[2] == "safe":
        assert run_engine()[1] == first
    else:
        x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.add_(1)
            gc.collect()
            x.add_(1)
        graph.replay()
    print("survived")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("capture", ["safe", "bare"])
def test_an_earlier_engine_is_pending_when_a_collection_is_forced(tiny, capture):
    run = run_code(PENDING_ENGINE, tiny(), capture)
    if capture == "safe":
        assert run.stdout.strip() == "survived", run.stderr
    else:
        assert run.returncode != 0
        assert "captur" in run.stderr


class Timed(Cycle):
    def __del__(self):
        time.time()


def test_finalizers_that_happen_to_run_are_not_blamed_on_the_function(device):
    def function(x):
        Timed()
        gc.collect()
        return x + 1

    settle(graphed(function, strict=True), function, torch.ones(1, device=device))
