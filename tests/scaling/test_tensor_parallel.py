"""Ranks that the engine starts itself, on gloo. Most are forked, which only skips their imports."""

import asyncio
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file
from support.models import (
    assert_replayed,
    device_step,
    greedy,
    holds_nothing,
    oracle,
    random_prompts,
    save_variant,
    tokens_of,
)
from support.scaling import assert_matches_the_oracle, fork_workers, load
from support.serving import Served, events_of, eventually

from graphsafe import LLM, EngineError, InputError, SamplingParams, StructuredOutputsParams
from graphsafe.cli import run
from graphsafe.engine import memory
from graphsafe.engine.ranks import communicator, leader, rounding, workers
from graphsafe.engine.ranks.follower import Follower
from graphsafe.layers.ranks import Ranks
from graphsafe.models.checkpoint import Checkpoint
from graphsafe.models.layout import Layout
from graphsafe.models.source import Source
from graphsafe.models.weights import Weights
from graphsafe.programs import beam_search

TWO = {"tensor_parallel_size": 2}


@pytest.fixture(autouse=True)
def started(monkeypatch):
    processes = fork_workers(monkeypatch)
    yield processes
    assert [it for it in processes if it.poll() is None] == []


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("llama-biased-tied", 2, {"streams": 4}),
        ("qwen3", 2, {"graphs": "piecewise"}),
        ("opt-norms-after", 3, {}),
        ("qwen3-moe", 2, {"cpu_moe": 1}),
        ("gpt-oss", 2, {"graphs": "off"}),
        ("gpt-oss-mxfp4", 2, {"cpu_moe": 1}),  # Five blocks, so the shares differ.
        ("falcon-h1", 2, {}),
        ("falcon-h1-biased", 2, {}),
        ("granite-moe", 2, {}),
        ("mamba2", 4, {}),  # A norm's group spans two ranks.
        ("ouro", 2, {}),
        ("huginn", 3, {}),
    ],
)
def test_each_kind_of_model_matches_the_oracle(tiny, started, name, size, options):
    with load(tiny(name), tensor_parallel_size=size, **options) as llm:
        assert_matches_the_oracle(llm, name, tiny(name))
        if options.get("graphs") != "off":
            assert_replayed(llm, 0.5)
    assert len(started) == size - 1


def test_more_ranks_than_key_value_heads_repeat_those(tmp_path):
    folder = save_variant("qwen2", tmp_path, num_attention_heads=4)
    with load(folder, tensor_parallel_size=4) as llm:
        assert_matches_the_oracle(llm, "qwen2", folder)


def test_experts_that_transformers_keeps_fused_are_split_too(tiny, tmp_path):
    model = oracle(tiny("qwen3-moe"))
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with load(tmp_path, **TWO) as llm:
        assert_matches_the_oracle(llm, "qwen3-moe", tiny("qwen3-moe"))


def test_all_that_a_request_can_ask_for_gives_what_one_rank_does(talker):
    choice = StructuredOutputsParams(regex="[a-m]{9}")
    every = [
        SamplingParams(seed=1, n=2, top_p=0.9, max_tokens=20, frequency_penalty=1.5, logit_bias={7: 3.0}),
        SamplingParams(seed=2, structured_outputs=choice, repetition_penalty=1.3),
        greedy(logits_processors=[lambda _, logits: -logits]),
        greedy(40, prompt_logprobs=1),
    ]
    drafts = {"model": talker, "num_speculative_tokens": 2, "step_cost": 1}

    def outcome(**options):
        with load(talker, kv_cache_tokens=112, speculative_config=drafts, **options) as llm:
            results = llm.generate(random_prompts(20, 9, 15, 45), every)
            context = llm.context([5, 6, 7])
            beams = asyncio.run(beam_search(context, greedy(4), num_beams=2))
            assert llm.stats().preemptions
            assert llm.stats().accepted_tokens
            assert_replayed(llm, 0.3)
        scores = [it.logprob for entry in results[-1].prompt_logprobs[1:] for it in entry.values()]
        return [it.token_ids for result in results for it in result.outputs], beams.text, scores

    tokens, text, scores = outcome()
    assert outcome(**TWO) == (tokens, text, pytest.approx(scores, abs=1e-3))


@pytest.mark.parametrize(("name", "method"), [("granite-moe", "ngram"), ("ouro", "self")])
def test_drafts_with_random_weights_that_do_not_depend_on_the_ranks(tiny, name, method):
    drafts, prompts = {"method": method, "num_speculative_tokens": 2, "step_cost": 1}, random_prompts(4, 19)
    expected = load(tiny(name), load_format="dummy").generate(prompts, greedy(logprobs=0))
    with load(tiny(name), load_format="dummy", speculative_config=drafts, **TWO) as llm:
        for result, other in zip(llm.generate(prompts, greedy(logprobs=0)), expected, strict=True):
            assert result.outputs[0].token_ids == other.outputs[0].token_ids
            assert result.outputs[0].cumulative_logprob == pytest.approx(other.outputs[0].cumulative_logprob)
        assert llm.stats().drafted_tokens


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss-mxfp4", "falcon-h1-biased", "ouro"])
def test_a_rank_reads_and_holds_only_its_shard(tiny, monkeypatch, name):
    checkpoint, copied, copy = Checkpoint(tiny(name)), [], torch.Tensor.copy_
    whole = checkpoint.outline(torch.float32, dummy=False).weights.nbytes
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, it: copied.append(it.nbytes) or copy(to, it))
    weights = checkpoint.build(torch.float32, Layout(torch.device("cpu"), ranks=Ranks(0, 2)), dummy=False)[1]
    assert sum(weights.fill()) == sum(copied) <= weights.nbytes < 0.52 * whole


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("llama", 4, "tensor_parallel_size=4 does not divide the model's 6 attention heads; .* are 1, 2, 6$"),
        ("llama", 3, "2 key-value heads; the sizes that would work are 1, 2, 6$"),
        ("falcon-h1", 6, "8 Mamba heads; the sizes that would work are 1, 2$"),
        ("gpt-oss-mxfp4", 6, "5 blocks of 32 inner channels; the sizes that would work are 1, 2$"),
        ("llama", 0, "tensor_parallel_size must be an integer from 1"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_would(
    tiny, started, monkeypatch, name, size, message
):
    monkeypatch.setattr(Source, "fetch_weights", lambda _: pytest.fail("it would download the weights"))
    with pytest.raises(InputError, match=message):
        LLM(tiny(name), device="cpu", tensor_parallel_size=size)
    assert not started


@pytest.mark.gpu
def test_more_ranks_than_gpus_are_refused(tmp_path, started):
    folder = save_variant("llama", tmp_path, num_attention_heads=32, head_dim=8)
    with pytest.raises(
        InputError, match="tensor_parallel_size=32 needs cuda:0 to cuda:31 on this host, and torch"
    ):
        LLM(folder, tensor_parallel_size=32)
    assert not started


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "bfloat16"}, "dtype is torch.float32 on rank 0, and torch.bfloat16 on rank 1"),
        ({"device": "cuda:99"}, "rank 1: device cuda:99 does not exist"),
        ({"tensor_parallel_size": 4}, "rank 1: tensor_parallel_size=4, but torchrun started 2 processes"),
        ({"model": "/nowhere/at/all"}, "rank 1: '/nowhere/at/all' is neither a folder"),
        ({"kv_cache_tokens": 1 << 30}, "rank 1: the weights .* do not fit"),
    ],
)
def test_what_another_rank_refuses_or_does_otherwise_is_named(tiny, monkeypatch, changes, message):
    start = workers.start

    def start_otherwise(launch, rank, arguments, threads):
        return start(launch, rank, type(arguments)(**vars(arguments) | changes), threads)

    monkeypatch.setattr(workers, "start", start_otherwise)
    with pytest.raises(InputError, match=message):
        load(tiny(), **TWO)


def test_the_first_rank_takes_a_smaller_cache_from_another(tiny, monkeypatch):
    start = workers.start
    monkeypatch.setattr(
        workers, "start", lambda *it: start(*it[:2], replace(it[2], kv_cache_tokens=256), it[3])
    )
    with load(tiny(), **TWO) as llm:
        assert llm.stats().total_pages == load(tiny(), kv_cache_tokens=256).stats().total_pages
        assert_matches_the_oracle(llm, "llama", tiny())


@pytest.fixture
def under_torchrun(monkeypatch):
    """As rank 1, with the store of the first node's agent."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "RANK": 1, "WORLD_SIZE": 2}
    for name, value in (variables | {"TORCHELASTIC_USE_AGENT_STORE": True}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(communicator, "_AGENT_PATIENCE", timedelta(seconds=0.3))
    held = [store]
    del store
    return held


@pytest.mark.parametrize("ends_after", [0, 0.6])
def test_a_node_does_not_wait_for_a_first_one_that_has_ended(talker, under_torchrun, capsys, ends_after):
    end = threading.Timer(ends_after, under_torchrun.clear)
    end.start()
    end.join(0.1)
    assert run(["generate", "Hello", f"--model={talker}", "-tp", "2"]) == 1
    assert not under_torchrun
    assert capsys.readouterr().err.startswith("graphsafe: error: rank 0 has ended, or cannot be reached")


def test_the_first_rank_says_whom_it_waits_for_and_gives_up(tiny, under_torchrun, monkeypatch, caplog):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(leader.Leader, "_torchrun_is_spent", False)
    monkeypatch.setattr(leader, "_LATE_SECONDS", 0)
    monkeypatch.setattr(communicator, "PATIENCE", timedelta(seconds=0.5))
    with pytest.raises(EngineError, match="rank 1 did not come within"):
        load(tiny(), **TWO)
    assert caplog.messages == ["still waiting for rank 1 to start"]


def test_a_kernel_that_waits_for_a_silent_rank_is_given_up(tiny, monkeypatch, started):
    with load(tiny(), **TWO) as llm:
        monkeypatch.setattr(communicator, "PATIENCE", timedelta(seconds=0.1))
        with pytest.raises(EngineError, match="some rank has not answered"):
            llm._driver.loop.runner.executor.leader.watching(Mock(query=lambda: False)).synchronize()
        assert started[0].poll() is not None


def test_a_follower_on_the_first_host_takes_that_ranks_address_and_rounding(monkeypatch, request):
    usual = rounding.read()
    request.addfinalizer(lambda: rounding.adopt(usual))
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    reply, join = [7, "192.0.2.1", rounding.read()], Mock()
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    monkeypatch.setattr(communicator, "join", join)
    for own in ("127.0.0.1", "192.0.2.2"):
        follower = Mock(_ask=lambda _: reply, **{"_leader.orders.own_address": own})
        Follower.meet(follower, None, torch.device("cpu"), {}, shares_cores=False)
    assert [it.args[-1] for it in join.mock_calls] == ["192.0.2.1", "192.0.2.2"]
    assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


def test_all_ranks_take_the_smallest_cache_and_a_failed_load_ends_them(tiny, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda *_: 6 << 20)
    with LLM(tiny(), device="cpu", **TWO) as llm:
        assert llm.stats().total_pages < 400
        assert_matches_the_oracle(llm, "llama", tiny())
    monkeypatch.setattr(Weights, "fill", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        load(tiny(), **TWO)


def test_graphs_go_before_the_communicator_even_if_nobody_closes(tiny, monkeypatch, started):
    threads, llm = torch.get_num_threads(), load(tiny(), **TWO)
    llm.generate(random_prompts(5), greedy())
    executor, left, leave = llm._driver.loop.runner.executor, [], communicator.leave
    assert executor.graph_stats().graphs
    monkeypatch.setattr(
        communicator, "leave", lambda it: left.append(executor.graph_stats().graphs) or leave(it)
    )
    del llm
    gc.collect()
    assert (left, started[0].poll(), torch.get_num_threads()) == ([0], 0, threads)


@pytest.mark.parametrize("put_off", [True, False])
def test_ctrl_c_in_the_middle_of_a_step_leaves_the_ranks_in_step(tiny, monkeypatch, put_off):
    if not put_off:
        monkeypatch.setattr(leader, "_ctrl_c_put_off", nullcontext)
    with load(tiny(), graphs="off", **TWO) as llm:
        calls, add_up = iter(range(1000)), Ranks.sum

        def interrupting(*arguments):
            if next(calls) == 7:
                signal.raise_signal(signal.SIGINT)
            return add_up(*arguments)

        monkeypatch.setattr(Ranks, "sum", interrupting)
        with pytest.raises(KeyboardInterrupt if put_off else EngineError):
            llm.generate(random_prompts(5), greedy())
        with nullcontext() if put_off else pytest.raises(EngineError, match="rank 0: KeyboardInterrupt"):
            assert_matches_the_oracle(llm, "llama", tiny())
            assert holds_nothing(llm)


@pytest.mark.parametrize("waits_in", ["a vote", "a collective"])
def test_a_rank_that_dies_fails_the_call_and_takes_the_others_along(tiny, started, waits_in):
    graphs = "full" if waits_in == "a vote" else "off"
    with load(tiny("opt"), tensor_parallel_size=3, graphs=graphs) as llm:
        stream = llm.stream([5], greedy(200))
        for _ in range(5):
            next(stream)
        os.kill(started[1].pid, signal.SIGSTOP)  # So that we are waiting for it when it dies.
        threading.Timer(0.3, started[1].kill).start()
        with pytest.raises(EngineError, match="rank 2 died"):
            list(stream)
        eventually(lambda: started[0].poll() is not None)
        with pytest.raises(EngineError, match="rank 2 died"):
            llm.generate([5], greedy())


@pytest.mark.parametrize("busy", [True, False])
def test_a_server_that_loses_a_rank_tells_its_clients_and_its_balancer(long_talker, started, busy):
    body = {"prompt": [5, 6], "max_tokens": 4000, "ignore_eos": True}
    with load(long_talker(), kv_cache_tokens=8192, **TWO) as llm, Served(llm) as server:
        assert server.call("/v1/completions", body | {"max_tokens": 4})[0] == 200
        with ThreadPoolExecutor() as pool:
            calls = [
                pool.submit(server.call, "/v1/completions", body | {"stream": it})
                for it in (False, True)[: 2 * busy]
            ]
            eventually(lambda: llm.stats().running == len(calls))
            eventually(lambda: not busy or llm.stats().generated_tokens > 30)
            assert server.call("/health")[0] == 200
            started[0].kill()
            eventually(lambda: server.call("/health")[0] == 503)
        assert "rank 1 died" in server.call("/health")[1]["error"]["message"]
        if busy:
            assert calls[0].result()[0] == 500
            assert events_of(calls[1].result()[1])[-1]["error"]["code"] == "engine_failed"


def test_two_engines_at_once_leave_torchs_default_group_alone(tiny):
    prompts, threads = random_prompts(5, 9), torch.get_num_threads()
    torch.set_num_threads(4)
    with load(tiny(), **TWO) as first, load(tiny(), **TWO) as second:
        assert not torch.distributed.is_initialized()
        assert tokens_of(first.generate(prompts, greedy())) == tokens_of(second.generate(prompts, greedy()))
        assert len(device_step(first).model.vocabulary.table) == 132
        first.close()
    assert torch.get_num_threads() == 4
    torch.set_num_threads(threads)
