"""How memory is divided, and what is refused."""

import json
import re

import pytest
import torch
from support.models import device_step, edit_json, greedy, random_prompts, tokens_of

from graphsafe import LLM, InputError, StructuredOutputsParams
from graphsafe.bench.shapes import SHAPES
from graphsafe.engine import memory
from graphsafe.engine.buckets import pad
from graphsafe.engine.limits import Limits
from graphsafe.models.checkpoint import Checkpoint
from graphsafe.models.layout import Layout

GIB = 2**30


@pytest.fixture
def shape(tmp_path):
    def folder(name):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
        return tmp_path

    return folder


def test_a_model_that_does_not_fit_is_refused_with_the_numbers_before_anything_is_allocated(device, shape):
    edit_json(
        (folder := shape("qwen3-30b-a3b")) / "config.json",
        moe_intermediate_size=768 * 1024,
        num_hidden_layers=2,
    )
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    with pytest.raises(InputError, match="use a smaller model") as raised:
        LLM(folder, device=device, dtype="bfloat16", load_format="dummy")
    assert re.search(
        r"weights \(2305\.\d+ GiB\), pages .*GiB.* slot .*GiB.* graphs .* need .* do not fit in",
        str(raised.value),
    )
    assert device == "cpu" or torch.cuda.max_memory_allocated() == peak


def test_a_cache_that_cannot_fit_is_refused_with_the_numbers(device, tiny):
    with pytest.raises(
        InputError, match=r"pages for 1,073,741,824 tokens \(512.00 GiB\).*lower kv_cache_tokens"
    ):
        LLM(tiny(), device=device, kv_cache_tokens=1 << 30)


@pytest.mark.parametrize("utilization", [None, 1.0])
@pytest.mark.parametrize("name", ["llama-3.2-1b", "falcon-h1-0.5b", "granite-4.0-h-tiny", "gpt-oss-20b"])
def test_a_plan_never_exceeds_the_budget(shape, monkeypatch, name, utilization):
    model, weights = outline = Checkpoint(shape(name)).outline(torch.bfloat16, Layout(torch.device("cuda")))
    slots = []
    for spare in (1.25, 2, 8, 64):
        budget = weights.nbytes + int(spare * GIB)
        monkeypatch.setattr(memory, "available_bytes", lambda *_, budget=budget: budget)
        limits = memory.plan_memory([outline], Limits(0, 256, 2048, 16384), utilization)
        step = memory.DeviceStep(model, limits, torch.device("meta"))
        tensors = [*step.state.values(), step.logits, step.bias, step.occurrences, step.page_table]
        assert sum(it.nbytes for it in tensors) + GIB <= spare * GIB
        slots.append(limits.slots)
    assert slots == sorted(slots)
    assert (slots[0] < 128, slots[-1]) == (True, 256)


def test_the_default_cache_leaves_a_host_half_of_what_is_left(shape, monkeypatch):
    model, weights = outline = Checkpoint(shape("ouro-1.4b")).outline(torch.float32)
    monkeypatch.setattr(memory, "available_bytes", lambda *_: weights.nbytes + 10 * GIB)
    wanted = Limits(0, 256, 2048, model.context_length)
    limits = memory.plan_memory([outline], wanted, None)
    assert 4 * GIB < memory.state_bytes(model.state, limits.pages, 0) <= 5 * GIB


@pytest.mark.parametrize("name", ["falcon-h1", "mamba2"])
def test_when_slots_run_out_requests_wait(device, tiny, monkeypatch, name):
    prompts = random_prompts(*range(1, 25))
    options = {"device": device, "dtype": "float32", "max_model_len": 64}
    expected = tokens_of(LLM(tiny(name), **options).generate(prompts, greedy(5)))
    weights = Checkpoint(tiny(name)).outline(torch.float32).weights
    monkeypatch.setattr(
        memory, "available_bytes", lambda *_: weights.nbytes + GIB * (device == "cuda") + 2**20
    )
    llm = LLM(tiny(name), **options)
    assert 1 < llm.stats().total_slots < 12
    assert tokens_of(llm.generate(prompts, greedy(5))) == expected
    assert (llm.stats().preemptions, llm.stats().free_slots) == (0, llm.stats().total_slots)


def test_mxfp4_experts_stay_packed(tiny):
    experts = device_step(LLM(tiny("gpt-oss-mxfp4"), device="cpu")).model.blocks[1]
    assert experts.up.weight.nbytes + experts.up.scales.nbytes == 12 * 320 * 96 * 17 // 32


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-3.2-1b", "qwen3-8b", "granite-4.0-h-tiny"])
def test_all_graphs_together_take_under_a_gigabyte(shape, name):
    with LLM(shape(name), load_format="dummy", kv_cache_tokens=1024) as llm:
        sizes, limits = range(1, 257), device_step(llm).limits
        decodes = {pad("decode", rows, rows, limits) for rows in sizes}
        mixed = {pad("mixed", 8 * size, rows, limits) for size in sizes for rows in (1, 8, 64, 256)}
        llm.prepare()
        graphs = llm.stats().graphs
    print(f"{graphs.graphs} graphs take {graphs.bytes / 2**20:.0f} MiB")
    assert graphs.graphs == 3 * len(decodes) + sum(it.short for it in decodes) + len(mixed)
    assert graphs.bytes < 1e9


@pytest.mark.parametrize(
    ("name", "method"), [("llama", "draft_model"), ("falcon-h1", "ngram"), ("huginn", "self")]
)
def test_a_prepared_engine_with_loops_or_drafts_captures_nothing_more(device, tiny, name, method):
    drafts = {
        "method": method,
        "num_speculative_tokens": 3,
        "step_cost": 1,
        "model": tiny() if method == "draft_model" else None,
    }
    llm = LLM(
        tiny(name),
        device=device,
        max_num_seqs=6,
        max_num_batched_tokens=32,
        speculative_config=drafts,
        kv_cache_tokens=512,
    )
    llm._driver.loop.runner.executor.rehearses = True  # A CPU would not.
    llm.prepare()
    before = llm.stats().graphs
    llm.generate(random_prompts(1, 40, 7, 3, 22, 5, 9, 2), [greedy(5 * it, logprobs=1) for it in range(1, 9)])
    after = llm.stats()
    assert (after.graphs.captures, after.graphs.eager_calls) == (before.captures, before.eager_calls)
    assert after.drafted_tokens


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_no_request_needs_a_kernel_that_preparing_did_not_compile(long_talker, monkeypatch, deterministic):
    from triton.runtime import JITFunction

    def run(kernel, *args, real=JITFunction.run, **kwargs):
        binaries.add((binary := real(kernel, *args, **kwargs)).hash)
        return binary

    binaries, options = set(), {"max_num_seqs": 3, "max_num_batched_tokens": 64, "kv_cache_tokens": 2048}
    monkeypatch.setattr(JITFunction, "run", run)
    llm = LLM(long_talker(), dtype="bfloat16", deterministic=deterministic, **options)
    llm.prepare()
    prepared, captures = set(binaries), llm.stats().graphs.captures
    for params in (
        greedy(4, prompt_logprobs=1, logprobs=5),
        greedy(4, temperature=1, top_k=9, top_p=0.5, presence_penalty=1, n=2),
        greedy(4, structured_outputs=StructuredOutputsParams(regex="[a-z]{9}")),
    ):
        for lengths in ([1], [14], [1100], [2, 30, 7, 70]):
            llm.generate(random_prompts(*lengths), params)
    assert binaries == prepared != set()
    assert llm.stats().graphs.captures == captures
