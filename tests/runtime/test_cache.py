"""Which graph serves a call, and how many are kept."""

import gc
import random
import sys
import weakref

import pytest
import torch
from support.graphs import assert_same, blamed, replays, settle

from graphsafe import graphed
from graphsafe.runtime import private


def function(x):
    return (x * 2).cumsum(-1) + len(x)


def recycled(device, calls):
    """Fresh tensors of a dozen layouts, each in the memory that the one before it has just left."""
    layouts = [((r, 24 // r), strides) for r in (1, 2, 3, 4, 6, 8) for strides in ((24 // r, 1), (1, r))]
    draw, block = random.Random(0), bytearray(96)
    values = torch.randn(calls, 24, device=device)
    for index in range(calls):
        flat = (
            torch.empty(24, device=device)
            if device == "cuda"
            else torch.frombuffer(block, dtype=torch.float32)
        )
        yield flat.copy_(values[index]).as_strided(*draw.choice(layouts))
        del flat


def test_layouts_on_one_recycled_address_each_get_their_own_graph(device):
    step, addresses = graphed(function, strict=True), []

    def check(x):
        addresses.append(x.data_ptr())
        return torch.equal(step(x), function(x))

    assert all(map(check, recycled(device, 3000)))
    assert max(map(addresses.count, set(addresses))) > 2900
    assert (step.stats().graphs, replays(step)) == (12, 3000 - 12)


@pytest.mark.gpu
def test_bare_graphs_cached_by_address_run_on_the_wrong_layout():
    graphs = {}

    def check(x):
        if x.data_ptr() not in graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                graphs[x.data_ptr()] = graph, function(x)
        graph, result = graphs[x.data_ptr()]
        graph.replay()
        return torch.equal(result, function(x))

    assert sum(map(check, recycled("cuda", 3000))) < 1000


def test_the_least_recently_used_graph_goes_first(device):
    weight = torch.randn(64, 64, device=device, dtype=torch.bfloat16)
    step = graphed(lambda x: x @ weight, max_graphs=2)
    a, b, c = (torch.randn(rows, 64, device=device, dtype=torch.bfloat16) for rows in (2, 3, 4))
    for x in (a, b, a, c, a):
        settle(step, step.__wrapped__, x)
    stats = step.stats()
    assert (stats.captures, stats.evictions, stats.graphs) == (3, 1, 2)
    settle(step, step.__wrapped__, b)
    assert step.stats().captures == 4
    step.clear()
    assert (step.stats().graphs, step.stats().bytes) == (0, 0)
    settle(step, step.__wrapped__, b)


def test_bytes_are_bounded(device):
    limit = 100 << 20
    step = graphed(torch.neg, max_bytes=limit)
    for size in range(12):
        settle(step, torch.neg, torch.ones((3 << 20) + size, device=device))
        assert 0 <= step.stats().bytes <= limit
    assert step.stats().evictions >= 8
    assert not step.stats().fallbacks
    too_large = torch.ones(20 << 20, device=device)
    for _ in range(5):
        assert_same(step(too_large), -too_large)
    assert blamed(step)[0] == "H28"
    assert step.stats().bytes <= limit


def test_weights_that_only_old_graphs_hold_count_as_their_bytes(device):
    model = torch.nn.Embedding(1 << 20, 4).to(device)
    step, ids = graphed(model, max_bytes=40 << 20), torch.zeros(1, dtype=torch.long, device=device)
    oldest = weakref.ref(model.weight)
    for _ in range(5):
        settle(step, model, ids)
        model.weight = torch.nn.Parameter(model.weight + 1)
    gc.collect()
    assert oldest() is None


@pytest.mark.gpu
def test_graphs_share_one_pool_and_give_it_back():
    def hungry(x):
        return (x.expand(64 << 20) + 1).sum()[None]

    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before, step = reserved(), graphed(lambda x, tag: hungry(x) + tag)
    x = torch.zeros(1, device="cuda")
    for tag in (*range(8), *range(8)):
        settle(step, step.__wrapped__, x, tag)
    assert step.stats().graphs == 8
    assert 256 << 20 <= step.stats().bytes < 300 << 20
    assert reserved() - before < 300 << 20
    step.clear()
    assert reserved() - before < 30 << 20


def held_bytes(device):
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_reserved()
    storages = (it.untyped_storage() for it in gc.get_objects() if type(it) is torch.Tensor)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_ten_thousand_calls_over_500_shapes_leave_memory_flat(device, monkeypatch):
    monkeypatch.delenv("GRAPHSAFE_COLLECT_IN_CAPTURE", raising=False)
    weight, draw = torch.randn(64, 64, device=device), random.Random(0)
    step, marks = graphed(lambda x: (x @ weight).relu(), max_graphs=16), []
    inputs = torch.randn(500, 64, device=device)
    for _ in range(5):
        for _ in range(2000):
            step(inputs[: draw.randint(1, 500)])
        marks.append((held_bytes(device), len(gc.get_objects())))
    print(marks, step.explain())
    (first_bytes, first_objects), stats = marks[0], step.stats()
    assert all(size < first_bytes + (8 << 20) and objects < first_objects + 20_000 for size, objects in marks)
    assert (stats.graphs, stats.evictions > 0, stats.replays > 300) == (16, True, True)
    assert stats.captures < 1000  # Without the check for thrashing, nearly every other call captures.
    assert "the shape of `x` takes more values than the cache has room for" in step.explain()
    hot = inputs[:7].T.contiguous().T
    for _ in range(6):
        step(hot)
    settle(step, step.__wrapped__, hot)


@pytest.mark.gpu
def test_a_snapshot_leaves_the_id_of_a_late_pool_alive():
    """A process that had made more than 256 pools would crash some time after its next capture."""
    pool = 0, int("100000")
    held = [pool[1]] * 8
    before = sys.getrefcount(held[0])
    for _ in range(4):
        private.pool_snapshot(pool, with_history=False)
    assert sys.getrefcount(held[0]) >= before
