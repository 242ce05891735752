"""`device_map`: runs of layers on other devices, each a section of the step's graph."""

import gc
import weakref

import pytest
import torch
from support.models import assert_replayed, device_step, greedy, random_prompts, tokens_of
from support.scaling import as_another_device, assert_matches_the_oracle, load

from graphsafe import LLM, InputError
from graphsafe.cache.state import state_bytes
from graphsafe.cli import run
from graphsafe.engine import memory
from graphsafe.engine.device_map import DeviceMap
from graphsafe.engine.limits import Limits
from graphsafe.models.checkpoint import Checkpoint
from graphsafe.models.layout import Layout
from graphsafe.models.weights import Weights

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# The main device, and the other. One GPU has to stand in for two, and so has a CPU.
PAIRS = [
    pytest.param("cpu", "cpu:1", id="cpu-cpu"),
    pytest.param("cuda:0", "cpu", id="gpu-cpu", marks=pytest.mark.gpu),
    pytest.param("cuda:0", "cuda", id="gpu-gpu", marks=pytest.mark.gpu),
    pytest.param("cpu", "cuda:0", id="cpu-gpu", marks=pytest.mark.gpu),
]
on_two_devices = pytest.mark.parametrize(("main", "other"), PAIRS)


@pytest.fixture(autouse=True)
def stand_ins(request, monkeypatch):
    if "other" in request.fixturenames:
        as_another_device(monkeypatch)


def assert_all_parts_replayed(llm):
    assert_replayed(llm, 0.5)
    assert device_step(llm).away
    for part in device_step(llm).away:
        assert part.run.stats().replays > 3
        for spec in part.state:
            assert device_step(llm).state[spec].device.type == part.device.type


@on_two_devices
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("qwen3", "0={main},1={other}"),
        ("opt-norms-after", "0={other},1={main}"),
        ("falcon-h1", "0-={other}"),
        ("granite-moe", "0={other},1={main},2={other}"),
        ("ouro", "0={main},1={other}"),
        ("huginn", "0={main},1-2={other}"),
    ],
)
def test_each_kind_of_model_matches_the_oracle(tiny, main, other, name, layers):
    llm = load(tiny(name), main, device_map=layers.format(main=main, other=other))
    assert_matches_the_oracle(llm, name, tiny(name))
    assert_all_parts_replayed(llm)


@on_two_devices
@pytest.mark.parametrize("streams", [1, 4, "auto"])
def test_gpt_oss_in_mxfp4_with_experts_on_the_cpu_and_a_map_from_the_first_prompt(tiny, main, other, streams):
    folder = tiny("gpt-oss-mxfp4")
    llm = load(folder, main, device_map={0: main, 1: other}, cpu_moe=True, streams=streams)
    assert_matches_the_oracle(llm, "gpt-oss-mxfp4", folder)
    assert_all_parts_replayed(llm)


@on_two_devices
@pytest.mark.parametrize("graphs", ["piecewise", "off"])
def test_other_modes_with_drafts_and_preemption(tiny, main, other, graphs):
    drafts = {"model": tiny("qwen3"), "num_speculative_tokens": 2, "step_cost": 1}
    options = {"graphs": graphs, "speculative_config": drafts, "kv_cache_tokens": 80}
    prompts = random_prompts(30, 14, 15)
    llm = load(tiny(), main, device_map={0: other, 1: main}, **options)
    assert tokens_of(llm.generate(prompts, greedy(20))) == tokens_of(
        load(tiny()).generate(prompts, greedy(20))
    )
    assert llm.stats().drafted_tokens
    assert llm.stats().preemptions


@pytest.mark.gpu
@pytest.mark.parametrize(("main", "other"), [("cuda:0", "cuda")])
def test_preparing_captures_the_other_gpus_graphs_too(tiny, main, other):
    llm = load(tiny(), main, device_map={0: main, 1: other}, max_num_seqs=4)
    llm.prepare()
    before = llm.stats().graphs
    assert_matches_the_oracle(llm, "llama", tiny())
    after = llm.stats().graphs
    assert device_step(llm).away[0].run.stats().replays > 20
    assert after.fallbacks == ()
    assert after.captures - before.captures <= 1  # A mixed step's logprobs.


@on_two_devices
def test_closing_frees_the_other_device_at_once(tiny, main, other):
    llm = load(tiny(), main, device_map={0: main, 1: other})
    llm.generate(random_prompts(5), greedy())
    weights = weakref.ref(device_step(llm).away[0].blocks[0].qkv.weight.untyped_storage())
    gc.disable()
    try:
        llm.close()
        assert weights() is None
    finally:
        gc.enable()


def test_the_cache_is_what_fits_on_the_tightest_device(tiny, monkeypatch):
    outline = Checkpoint(tiny()).outline(torch.float32, Layout(GPU, [GPU, CPU]))
    page, wanted = state_bytes(outline.weights.away[0].state, 1, 0), Limits(0, 4, 64, 256)
    assert outline.weights.bytes_on[CPU] < outline.weights.nbytes / 2
    budgets = {GPU: 1 << 40, CPU: outline.weights.bytes_on[CPU] + 41 * page}
    monkeypatch.setattr(memory, "available_bytes", lambda device, _: budgets[device])
    assert memory.plan_memory([outline], wanted, None).pages == 19
    budgets[CPU] -= 41 * page
    with pytest.raises(InputError, match="available on cpu"):
        memory.plan_memory([outline], wanted, None)


@pytest.mark.parametrize(
    "given", [" 2- = cpu, 0 - 1=cpu,", {range(3): "cpu", "3": CPU}, {3: "cpu", "0-2": "cpu"}, {"0-": "cpu"}]
)
def test_spellings(given):
    assert DeviceMap(given).by_layer(4) == [CPU] * 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({0: "cpu", 1: "cuda:99"}, "device_map: device cuda:99 does not exist"),
        ({"0-": "disk"}, "device_map: device must be .* not 'disk'"),
        ("0=cpu,2=cpu", "misses layer 1; the model has layers 0 to 2"),
        ({0: "cpu"}, "misses layers 1 to 2"),
        ("0-1=cpu,1-2=cpu", "places layer 1 twice"),
        ("0-=cpu,2=cpu", "places layer 2 twice"),
        ("0-3=cpu", "names layer 3, and the model has layers 0 to 2"),
        ({range(10**12): "cpu"}, "names layer 999999999999"),
        ("2-0=cpu", "'2-0' is not a layer or a range"),
        ({"model.layers.0": "cpu"}, "is not a layer or a range"),
        ({True: "cpu"}, "True is not a layer"),
        ("auto", "'auto' is not a layer or a range of them, as in"),
        ("0-2", "each range needs a device's name"),
        ({}, "device_map must be like"),
        (["cpu"], "device_map must be like"),
    ],
)
def test_a_bad_map_is_refused_before_loading(tiny, monkeypatch, given, message):
    folder = tiny("granite-moe")
    monkeypatch.setattr(Weights, "__init__", None)
    with pytest.raises(InputError, match=message):
        LLM(folder, device_map=given)


@pytest.mark.parametrize("other", ["cpu:1"])
def test_what_cannot_be_combined_is_refused_by_name(tiny, other):
    with pytest.raises(InputError, match="device_map and tensor_parallel_size cannot be combined"):
        LLM(tiny(), device_map="0-=cpu", tensor_parallel_size=2)
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    with pytest.raises(
        InputError, match="speculative_config cannot be combined with a device_map that takes"
    ):
        LLM(tiny("falcon-h1"), device="cpu", device_map={"0-": other}, speculative_config=drafts)


@on_two_devices
def test_the_command_takes_a_map(main, other, talker, capsys):
    common = "generate", "Hello", f"--model={talker}", "--max-tokens=6", "--dtype=float32"
    assert run([*common]) == 0
    expected = capsys.readouterr().out
    assert run([*common, f"--device={main}", f"--device-map=0={main},1={other}"]) == 0
    assert capsys.readouterr().out == expected
    assert run([*common, "--device-map=0=cpu"]) == 2
    assert "misses layer 1" in capsys.readouterr().err
