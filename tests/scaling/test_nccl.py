"""NCCL's collectives inside CUDA graphs, as far as one GPU can show them."""

import json
import os
import signal
import threading

import pytest
from support.models import assert_replayed, greedy
from support.scaling import assert_matches_the_oracle, fork_workers, load

from graphsafe import EngineError
from graphsafe.engine import settings
from graphsafe.engine.ranks.launch import WORKER_VARIABLE, Launch

pytestmark = pytest.mark.gpu


@pytest.fixture
def sharing_the_gpu(monkeypatch):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over loopback."""

    def as_another_host(environment):
        launch = json.loads(environment[WORKER_VARIABLE]) | {"local_rank": 0}
        return environment | {WORKER_VARIABLE: json.dumps(launch), "NCCL_HOSTID": "another"}

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(settings, "find_launch", lambda size: Launch(0, size, 0, 1))
    started = fork_workers(monkeypatch, as_another_host)
    yield started
    assert started[0].poll() is not None


def assert_collectives_were_captured(llm):
    assert_replayed(llm)
    variants = llm._driver.loop.runner.executor._graphed[0]._router.cache.captured
    assert variants
    assert [it for it in variants if not it.trace.groups or it.trace.on_host] == []


@pytest.mark.parametrize(
    ("name", "streams"), [("llama", "auto"), ("gpt-oss-mxfp4", 1), ("granite-moe", 4), ("huginn", 1)]
)
def test_a_group_of_one(tiny, monkeypatch, name, streams):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "alone")
    with load(tiny(name), "cuda", streams=streams) as llm:
        assert_matches_the_oracle(llm, name, tiny(name))
        assert_collectives_were_captured(llm)


@pytest.mark.parametrize(
    ("name", "streams"), [("llama", "auto"), ("gpt-oss-mxfp4", 1), ("granite-moe", 4), ("ouro", 1)]
)
def test_two_ranks(tiny, sharing_the_gpu, name, streams):
    with load(tiny(name), "cuda", tensor_parallel_size=2, streams=streams) as llm:
        assert_matches_the_oracle(llm, name, tiny(name))
        assert_collectives_were_captured(llm)
    assert sharing_the_gpu[0].poll() == 0


@pytest.mark.parametrize("graphs", ["full", "off"])
def test_a_rank_that_dies_while_a_kernel_waits_for_it(tiny, sharing_the_gpu, graphs):
    with load(tiny(), "cuda", tensor_parallel_size=2, graphs=graphs) as llm:
        stream = llm.stream([5], greedy(200))
        for _ in range(5):
            next(stream)
        os.kill(sharing_the_gpu[0].pid, signal.SIGSTOP)
        threading.Timer(0.5, sharing_the_gpu[0].kill).start()
        with pytest.raises(EngineError, match="rank 1 died"):
            list(stream)
    with load(tiny(), "cuda", tensor_parallel_size=1) as llm:  # The GPU is free again.
        assert_matches_the_oracle(llm, "llama", tiny())
