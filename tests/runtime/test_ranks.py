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

    def total(x, group=None):
        y = x * 2
        dist.all_reduce(y, group=group)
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
ENDING = """
    if dist.is_initialized():
        dist.destroy_process_group()
    print(json.dumps(report))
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
"""


def run_ranks(code, tmp_path, size, backend):
    def one(rank):
        script = "".join(map(textwrap.dedent, (RANK, code, ENDING)))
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
    """
    (report,) = run_ranks(code, tmp_path, 1, backend)
    assert (report["first"][0][-1], report["second"][0][-1]) == ([1, 4], [2, 8])


def test_a_destroyed_group_and_its_store_are_freed_as_in_the_eager_program(tmp_path):
    """A gloo thread that is still there when Python exits may abort the process."""
    code = """
        import os, weakref
        steps = {"eager": total, "cleared": graphed(total, strict=True), "kept": graphed(total, strict=True)}
        dist.destroy_process_group()
        for name, step in steps.items():
            store = sys.argv[1] + name
            dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=60), 1, 0)
            group = weakref.ref(dist.group.WORLD)
            run(name, step)
            if name == "cleared":
                step.clear()
            dist.destroy_process_group()
            report[name] = report[name][0][-1], group() is not None, os.path.exists(store)
    """
    (report,) = run_ranks(code, tmp_path, 1, "gloo")
    assert report["eager"] == [None, False, False]
    assert report["cleared"] == report["kept"] == [[1, 4], False, False]


def test_clear_frees_groups_that_were_arguments_though_one_rank_holds_on_to_its_own(tmp_path):
    code = """
        import weakref

        def by_hand(name):
            store = dist.FileStore(sys.argv[1] + name, size)
            store.set_timeout(datetime.timedelta(seconds=60))
            group = dist.ProcessGroup(store, rank, size)
            kind = group.BackendType.GLOO
            group._set_default_backend(kind)
            group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, size))
            return group

        step, seen = graphed(total, strict=True), []
        for make in (lambda: by_hand("a"), lambda: by_hand("b"), dist.new_group):
            group = make()
            run("each", lambda x: step(x, group))
            seen.append(weakref.ref(group))
            step.clear()
            if rank and len(seen) == 1:
                held = group
        dist.destroy_process_group()
        del group
        report = step.stats().replays, [it() is not None for it in seen]
        held = None
    """
    assert run_ranks(code, tmp_path, 2, "gloo") == [[12, [False, False, False]], [12, [True, False, False]]]


def test_a_custom_operator_that_takes_a_group_replays(tmp_path):
    code = """
        library = torch.library.Library("own", "DEF")
        library.define("total(Tensor x, __torch__.torch.classes.c10d.ProcessGroup group) -> Tensor")
        library.impl("total", lambda x, group: total(x, dist.ProcessGroup.unbox(group)), "CPU")
        step = graphed(lambda x: torch.ops.own.total(x, dist.group.WORLD.boxed()), strict=True)
        run("own", step)
        step.clear()
    """
    (report,) = run_ranks(code, tmp_path, 1, "gloo")
    assert report["own"][0][-1] == [1, 4]


def test_a_collective_that_returns_no_work_replays(tmp_path):
    """As NCCL's synchronous ones do, which the tape runs when a capture is abandoned."""
    code = """
        library = torch.library.Library("c10d", "IMPL")
        library.impl("allreduce_", lambda tensors, *_: (tensors, dist.Work.boxed(None)), "CPU")
        run("null", graphed(total, strict=True))
    """
    (report,) = run_ranks(code, tmp_path, 1, "gloo")
    assert report["null"][0][-1] == [1, 4]


def test_a_group_that_ends_within_the_call_is_not_replayed(tmp_path):
    code = """
        def total_in_own_group(x):
            y = total(x, group := dist.new_group())
            dist.destroy_process_group(group)
            return y

        run("own", graphed(total_in_own_group))
    """
    (report,) = run_ranks(code, tmp_path, 1, "gloo")
    assert report["own"] == [[[0, 0]] * 5, ["H29"]]


def test_a_rank_whose_call_cannot_be_keyed_still_votes(tmp_path):
    code = """
        step, endless, extra = graphed(lambda x, _: total(x)), [], [None]
        endless.append(endless)
        spoil = lambda call: extra.__setitem__(0, endless if rank and call == 3 else None)
        run("spoilt", lambda x: step(x, extra[0]), before=spoil)
        report = step.stats().replays, [it.hazard for it in step.stats().fallbacks]
    """
    assert run_ranks(code, tmp_path, 2, "gloo") == [[3, ["H29"]], [3, ["H10"]]]


def test_a_call_that_replaces_the_group_does_not_vote_in_the_old_one(tmp_path):
    code = """
        replaces = [False]

        def total_in_latest_group(x):
            if replaces[0]:
                dist.destroy_process_group()
                dist.init_process_group(backend, f"file://{sys.argv[1]}2", rank=rank, world_size=2)
            return total(x)

        once = lambda call: replaces.__setitem__(0, call == 3)
        run("replaced", graphed(total_in_latest_group), (2,) * 7, once)
    """
    for report in run_ranks(code, tmp_path, 2, "gloo"):
        assert report["replaced"][0][-1] == [2, 4]


def test_a_replay_waits_for_a_collective_on_the_host(device, tmp_path):
    code = f"""
        import graphsafe, time
        on_device = torch.ones(2, device="{device}")
        hold_one_rank_back = graphsafe.eager(lambda: time.sleep(0.05 * rank))

        def total_beside_device_work(x):
            on_device.sin_()
            hold_one_rank_back()
            return total(x)

        run("beside", graphed(total_beside_device_work, strict=True))
    """
    for report in run_ranks(code, tmp_path, 2, "gloo"):
        assert report["beside"][0][-1] == [1, 4]
