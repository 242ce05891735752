import json
from dataclasses import replace

import pytest
import torch
from support.models import device_step, greedy, random_prompts
from support.process import run_python
from torch.utils._python_dispatch import TorchDispatchMode

from graphsafe import LLM
from graphsafe.runtime.declarations import early_reads_of

DEPENDENT = {"multiply_vectors", "_rms_norm", "_finish", "attend_one_token", "store_tokens", "attend_tiles",
             "_scan_runs", "_choose", "update_one_token", "convolve_tiles", "scan_rows", "choose_experts",
             "sort_pairs", "multiply_groups", "add_shares", "experts_up", "experts_down",
             "multiply_tiles", "multiply_segments", "attend_few_tokens", "apply_gain", "attend_in_order",
             "scan_tokens"}  # fmt: skip

ORDINARY = {"embedding", "expand_plan", "polar", "native_layer_norm", "layer_norm", "index_select", "accept"}


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_with_dependent_launch_only_from_sm90(tiny, capability):
    pytest.importorskip("triton")
    run = run_python(
        "-m",
        "support.compile_kernels",
        capability,
        tiny("granite-moe"),
        tiny("gpt-oss-mxfp4"),
        tiny("ouro"),
        env={"TRITON_INTERPRET": "0"},
    )
    assert run.returncode == 0, run.stderr
    waits = json.loads(run.stdout)
    assert set(waits) == DEPENDENT | {
        "_expand",
        "_look_up",
        "_accept",
        "_keep_ready",
        "_locate",
        "_close_loop",
    }
    assert {name for name in waits if waits[name]} == (DEPENDENT if capability == 90 else set())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "granite-moe"])
def test_the_path_for_older_gpus_gives_the_same_bits(tiny, monkeypatch, name):
    from graphsafe.kernels.gpu.launch import dependent

    def logits():
        llm = LLM(tiny(name), device="cuda", dtype="bfloat16")
        outputs = [
            llm.generate(random_prompts(*lengths), greedy(40, logprobs=3)) for lengths in ([90], [5, 70])
        ]
        assert llm.stats().replayed_steps == llm.stats().steps
        return outputs

    usual = logits()
    monkeypatch.setenv("GRAPHSAFE_DEPENDENT_LAUNCH", "0")
    assert dependent(torch.device("cuda", 0)) == {"DEPENDENT": False}
    assert logits() == usual


def overlap(*tensors):
    """By the span of their addresses: each layer's state is a part of one storage."""
    starts = [it.data_ptr() for it in tensors]
    lasts = [
        sum((size - 1) * stride for size, stride in zip(it.shape, it.stride(), strict=True)) for it in tensors
    ]
    ends = [it.data_ptr() + (last + 1) * it.element_size() for it, last in zip(tensors, lasts, strict=True)]
    return max(starts) < min(ends)


class EarlyReadChecker(TorchDispatchMode):
    """An ordinary launch starts after all before it are over, so only its own and later writes can race."""

    def __init__(self):
        super().__init__()
        self.in_flight, self.races, self.checked = [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.__name__.partition(".")[0], func(*args, **(kwargs or {}))
        named = dict(zip(func._schema.arguments, args, strict=False))
        for parameter, tensor in named.items():
            if parameter.name in (early_reads_of(func) or ()) and tensor is not None:
                self.checked += 1
                if any(overlap(tensor, other) for other in self.in_flight):
                    self.races.append(parameter.name)
        if name in ORDINARY:
            self.in_flight = []
        elif func.namespace != "graphsafe":
            return result
        self.in_flight += [value for it, value in named.items() if it.alias_info and it.alias_info.is_write]
        self.in_flight += [
            it for it in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(it)
        ]
        return result


def early_read_races(llm):
    with EarlyReadChecker() as checker:
        llm.generate(random_prompts(5), greedy(5))
    assert checker.checked
    return checker.races


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "dynamic-rope",
        "gemma3",
        "opt",
        "opt-norms-after",
        "falcon-h1",
        "granite-moe",
        "mamba2",
        "gpt-oss",
        "ouro",
        "huginn",
    ],
)
def test_nothing_that_a_kernel_reads_early_may_still_be_being_written(tiny, name):
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "step_cost": 1}
    assert not early_read_races(LLM(tiny(name), device="cpu", graphs="off", speculative_config=drafts))


def test_the_checker_sees_rope_computed_just_before_attention(tiny, monkeypatch):
    llm = LLM(tiny(), device="cpu", graphs="off")
    model = device_step(llm).model

    def forward(batch):
        stream = torch.nn.functional.embedding(batch.token_ids, model.vocabulary.table)
        model.blocks[0].add_to(stream, replace(batch, turns=model.rope.turns(batch)))
        return stream

    monkeypatch.setattr(type(model), "forward", staticmethod(forward))
    assert set(early_read_races(llm)) == {"turns"}
