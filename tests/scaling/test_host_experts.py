"""`cpu_moe`: routed experts in host memory, computed between the segments of a graph."""

import json

import pytest
import torch
from support.models import (
    assert_replayed,
    device_step,
    greedy,
    random_prompts,
    record_logits,
    save_variant,
    tokens_of,
)
from support.process import run_code
from support.scaling import assert_matches_the_oracle, load

from graphsafe import LLM, InputError
from graphsafe.bench.shapes import SHAPES
from graphsafe.cli import run
from graphsafe.layers import experts, host


def layers_of(llm):
    blocks = (getattr(it, "second", it) for it in device_step(llm).model.blocks)
    return [it for it in blocks if isinstance(it, experts.Experts)]


@pytest.mark.parametrize(
    ("name", "streams"),
    [("qwen3-moe", 1), ("granite-moe", 4), ("granite-moe", "auto"), ("gpt-oss", 4), ("gpt-oss-mxfp4", 1)],
)
def test_the_rest_replays_and_the_oracle_agrees(device, tiny, name, streams):
    llm = load(tiny(name), device, cpu_moe=True, streams=streams)
    assert_matches_the_oracle(llm, name, tiny(name))
    assert_replayed(llm)
    for layer in layers_of(llm):
        assert {it.device.type for it in (*layer.up, *layer.down) if it is not None} == {"cpu"}
        assert layer.router.weight.device.type == device


@pytest.mark.parametrize(("graphs", "count"), [("piecewise", 1), ("off", 2), ("full", 99), ("full", 0)])
def test_a_number_moves_the_first_layers(device, tiny, graphs, count):
    llm = load(folder := tiny("granite-moe"), device, cpu_moe=count, graphs=graphs)
    assert [type(it) is experts.HostExperts for it in layers_of(llm)] == [it < count for it in range(3)]
    assert_matches_the_oracle(llm, "granite-moe", folder)


def test_drafts_are_verified_through_the_host(device, tiny):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "step_cost": 1}
    llm = load(folder := tiny("granite-moe"), device, cpu_moe=True, speculative_config=drafts)
    assert_matches_the_oracle(llm, "granite-moe", folder)
    assert llm.stats().drafted_tokens


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3-moe", "granite-moe", "gpt-oss-mxfp4"])
def test_bf16_logits_are_as_near_to_float32_as_with_all_on_the_gpu(tiny, name):
    prompts = random_prompts(*range(1, 41))

    def logits(**options):
        llm = load(tiny(name), "cuda", **options)
        recorded = record_logits(llm)
        llm.generate(prompts, greedy(1))
        assert_replayed(llm)
        return torch.stack([recorded[tuple(it)][0] for it in prompts])

    exact, on_gpu, split = logits(), logits(dtype="bfloat16"), logits(dtype="bfloat16", cpu_moe=True)
    torch.testing.assert_close(logits(cpu_moe=True), exact, rtol=0, atol=1e-3)
    # The median, since either may round a router's near tie the other way.
    errors = [(it - exact).norm(dim=1).median().item() for it in (split, on_gpu)]
    print(f"error, times that with all on the GPU: {errors[0] / errors[1]:.2f}")
    assert errors[0] < 1.3 * errors[1]


@pytest.mark.gpu
def test_staging_is_pinned_and_waited_for_when_the_gpu_lags(tiny, monkeypatch):
    prompts, pinned = random_prompts(9, 20), []
    expected = tokens_of(load(tiny("qwen3-moe"), "cuda").generate(prompts, greedy()))
    llm = load(tiny("qwen3-moe"), "cuda", cpu_moe=True, enable_prefix_caching=False)
    llm.generate(prompts, greedy())

    def download_late(*tensors):
        torch.cuda._sleep(4_000_000)
        staged = host.download(*tensors)
        pinned.extend(it.is_pinned() for it in staged)
        torch.cuda._sleep(4_000_000)  # The upload is late too, and its buffer is dropped meanwhile.
        for _ in range(4):
            torch.empty_like(staged[0], pin_memory=True).fill_(torch.nan)
        return staged[0], staged[1].clamp(-1, 11), staged[2]

    monkeypatch.setattr(experts, "download", download_late)
    assert tokens_of(llm.generate(prompts, greedy())) == expected
    assert set(pinned) == {True}
    assert_replayed(llm)
    monkeypatch.setattr(host, "_wait_for", lambda _: None)
    assert tokens_of(llm.generate(prompts, greedy())) != expected


LOADING = """
    import re, sys, torch
    from graphsafe import LLM
    from graphsafe.models import tensor_files

    def memory(field):
        return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

    LLM(sys.argv[3], device=sys.argv[2], cpu_moe=True).close()  # Libraries take their memory.
    for limit in (8 << 20, 1 << 60):
        tensor_files._READ_A_MAPPING_BYTES, before = limit, memory("VmRSS")
        LLM(sys.argv[1], device=sys.argv[2], cpu_moe=True, dtype="float32", max_model_len=64).close()
        print(memory("VmHWM") - before, torch.cuda.max_memory_allocated() if sys.argv[2] == "cuda" else 0)
"""


def test_loading_holds_one_copy_and_none_on_the_gpu(device, tiny, tmp_path):
    folder = save_variant("qwen3-moe", tmp_path, moe_intermediate_size=4096)
    size = (folder / "model.safetensors").stat().st_size
    finished = run_code(LOADING, folder, device, tiny("qwen3-moe"))
    assert finished.returncode == 0, finished.stderr
    peak, on_gpu, peak_with_one_mapping, _ = map(int, finished.stdout.split())
    assert peak < 1.35 * size < 1.8 * size < peak_with_one_mapping
    assert on_gpu < size / 4  # One layer's first matrices would be a third.


def test_the_default_cache_is_small_enough_for_a_small_gpu(device, tmp_path):
    small = {"num_hidden_layers": 1, "num_experts": 8, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3-30b-a3b"] | small))
    for options, tokens in (({}, 16_384), ({"max_model_len": 32_000}, 32_000)):
        llm = LLM(tmp_path, device=device, dtype="bfloat16", load_format="dummy", cpu_moe=True, **options)
        assert llm.stats().total_pages * 16 == tokens


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("llama", True, "cpu_moe needs a model with experts, and this llama has none"),
        ("qwen3-moe", -1, "cpu_moe, if not True or False, must be an integer of at least 0"),
        ("qwen3-moe", "yes", "not 'yes'"),
    ],
)
def test_refusals(tiny, name, value, message):
    with pytest.raises(InputError, match=message):
        LLM(tiny(name), cpu_moe=value)


def test_the_commands_take_it(long_talker, capsys, monkeypatch):
    common = "generate", "Hello", f"--model={long_talker('qwen3-moe')}", "--max-tokens=6", "--dtype=float32"
    visited, compute, found = set(), experts.HostExperts.compute, []
    monkeypatch.setattr(experts.HostExperts, "compute", lambda *it: visited.add(it[0]) or compute(*it))
    for flags in ((), ("--n-cpu-moe=1",), ("--cpu-moe",)):
        visited.clear()
        assert run([*common, *flags]) == 0
        found.append((len(visited), capsys.readouterr().out))
    assert found == [(count, found[0][1]) for count in range(3)]
    assert run([*common, "--cpu-moe", "--n-cpu-moe=1"]) == 2
