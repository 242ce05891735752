"""Collectives: two gloo ranks decide together, and NCCL is captured."""

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.process import run_code

RANK = """
    import datetime, json, sys, torch, torch.distributed as dist
    from graphsafe import graphed
    from graphsafe.runtime import ranks

    rank, size, backend = int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    dist.init_process_group(backend, f"file://{sys.argv[1]}", datetime.timedelta(seconds=60), size, rank)
    torch.set_grad_enabled(False)
    device, report = "cuda" if backend == "nccl" else "cpu", {}

    def total(x):
        y = x * 2
        dist.all_reduce(y)
        return y + 1

    def run(name, step, lengths=(2,) * 5, before=lambda call: None):
        history = []
        for call, length in enumerate(lengths):
            before(call)
            found = step(torch.full((length,), float(call + rank), device=device))
            assert found[0] == 2 * sum(call + it for it in range(size)) + 1, (name, found)
            stats = step.stats() if hasattr(step, "stats") else None
            history.append(stats and (stats.captures, stats.replays))
        report[name] = history, stats and [it.hazard for it in stats.fallbacks]
"""
TWO_RANKS = """
    run("alike", graphed(total))
    run("one reads", graphed(lambda x: total(x) + (0 * x.sum().item() if rank else 0)))
    flag = [0]
    changing = graphed(lambda x: total(x) + 0 * flag[0])
    run("one changes", changing, (2,) * 7, lambda call: flag.__setitem__(0, rank and call >= 3))
    run("one has another shape", graphed(lambda x: total(x[:1])), [2, 2, 2, *[2 + rank] * 4])
    run("barrier", graphed(lambda x: (dist.barrier(), total(x))[1]))
    ranks._JOIN_TIMEOUT = datetime.timedelta(seconds=0.3)
    lonely = lambda x: total(x)
    lonely.__qualname__ = "lonely"
    run("one is not graphed", lonely if rank else graphed(lonely))
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(report))
"""


def run_ranks(code, tmp_path, size, backend):
    def one(rank):
        script = textwrap.dedent(RANK) + textwrap.dedent(code)
        env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        run = run_code(script, tmp_path / "store", rank, size, backend, env=env)
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout.splitlines()[-1])

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(one, range(size)))


def test_two_ranks_capture_replay_and_fall_back_together(tmp_path):
    first, second = run_ranks(TWO_RANKS, tmp_path, 2, "gloo")
    assert first["alike"] == second["alike"] == [[[0, 0], [1, 1], [1, 2], [1, 3], [1, 4]], []]
    never = [[0, 0]] * 5
    assert (first["one reads"], second["one reads"]) == ([never, ["H29"]], [never, ["H1"]])
    again = [[[0, 0], [1, 1], [1, 2], [1, 2], [2, 3], [2, 4], [2, 5]], []]
    for name in ("one changes", "one has another shape"):
        assert first[name] == second[name] == again
    assert first["barrier"] == second["barrier"] == first["one is not graphed"] == [never, ["H29"]]


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_a_group_of_one_replays_and_a_destroyed_group_is_never_used(tmp_path, backend):
    code = """
        step = graphed(total, strict=True)
        run("first", step)
        if backend == "nccl":
            step.clear()
        dist.destroy_process_group()
        dist.init_process_group(backend, f"file://{sys.argv[1]}2", datetime.timedelta(seconds=60), 1, 0)
        run("second", step)
        step.clear()
        dist.destroy_process_group()
        print(json.dumps(report))
    """
    (report,) = run_ranks(code, tmp_path, 1, backend)
    assert (report["first"][0][-1], report["second"][0][-1]) == ([1, 4], [2, 8])
