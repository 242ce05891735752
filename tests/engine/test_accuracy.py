"""The error of half-precision logits against float32, beside that of transformers."""

import pytest
import torch
from support.models import (
    greedy,
    oracle,
    oracle_logits,
    random_prompts,
    record_logits,
    save_random,
    save_variant,
    tokens_of,
)

from graphsafe import LLM
from graphsafe.bench.shapes import SHAPES

pytestmark = pytest.mark.gpu


def check_error(folder, dtype=torch.bfloat16):
    """On each path: prefill and decode, of one row, a few and many, short and past one split.

    A token that is sent to another expert outweighs many that are not, so each path is judged on many.
    Such tokens would also hide a small error in all the others, which the median shows.
    """
    exact, theirs = oracle(folder, "cuda"), oracle(folder, "cuda", dtype)
    llm = LLM(folder, device="cuda", dtype=dtype, kv_cache_tokens=8192, max_num_seqs=64)
    recorded, longest = record_logits(llm), min(700, llm.max_model_len - 16)
    lengths = [2, 20, 64, 128, 150, longest, *[5] * 58]
    prompts = random_prompts(*lengths, vocabulary=exact.config.vocab_size)
    for rows in (1, 2, 64):
        tokens = [
            it
            for first in range(0, 64, rows)
            for it in tokens_of(llm.generate(prompts[first : first + rows], greedy(5)))
        ]
        ours = torch.stack([torch.stack(recorded.pop(tuple(prompt))) for prompt in prompts])
        truth, peer = (logits_of(model, prompts, tokens) for model in (exact, theirs))
        for path, part in (("prefill", slice(1)), ("decode", slice(1, None))):
            errors = [(it - truth)[:, part].norm(dim=2) for it in (ours, peer)]
            whole, median = (of(errors[0]) / of(errors[1]) for of in (torch.norm, torch.median))
            own = errors[0].norm() / truth[:, part].norm()
            print(f"{path} of {rows}: {own:.4f}, {whole:.2f} times transformers', median {median:.2f}")
            assert max(whole, median) <= 1.5
    assert llm.stats().replayed_steps == llm.stats().steps


def logits_of(model, prompts, tokens):
    """The short prompts have one length, and go together."""
    each = [oracle_logits(model, *pair) for pair in zip(prompts[:6], tokens[:6], strict=True)]
    ids = torch.tensor([prompt + own[:-1] for prompt, own in zip(prompts[6:], tokens[6:], strict=True)])
    return torch.cat([torch.stack(each), model(ids.cuda(), use_cache=False).logits[:, -5:].float()])


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "opt",
        "falcon-h1-biased",
        "granite-dense",
        "mamba2",
        "qwen3-moe",
        "gpt-oss",
    ],
)
def test_bfloat16_error_of_every_family(tiny, name):
    check_error(tiny(name))


@pytest.mark.parametrize("name", ["granite-moe", "gpt-oss-mxfp4"])
def test_float16_error(tmp_path, name):
    """Every expert is chosen. In float16 so few choices differ that one of them would decide the result."""
    check_error(save_variant(name, tmp_path, num_local_experts=4, num_experts_per_tok=4), torch.float16)


def test_bfloat16_error_of_the_real_weight_cut(cut):
    check_error(cut)


_SETTINGS = {
    "falcon_h1": {
        "embedding_multiplier": 5.66,
        "key_multiplier": 0.39,
        "ssm_out_multiplier": 0.24,
        "mlp_multipliers": [0.88, 0.59],
        "ssm_multipliers": [0.35, 0.25, 0.35, 0.5, 0.35],
    },
    "granitemoehybrid": {
        "mamba_chunk_size": 16,  # Only transformers reads it, and needs memory for its square.
        "layer_types": ["mamba", "attention"],
        "embedding_multiplier": 12,
        "residual_multiplier": 0.22,
        "attention_multiplier": 2**-7,
        "logits_scaling": 6,
    },
}


@pytest.mark.parametrize("shape", [*SHAPES, "gpt-oss-20b-unpacked"])
def test_bfloat16_error_at_the_benchmarks_widths(tmp_path, shape):
    settings = {**SHAPES[shape.removesuffix("-unpacked")], "num_hidden_layers": 2, "vocab_size": 4096}
    if shape.endswith("-unpacked"):
        del settings["quantization_config"]
    family = settings.pop("model_type")
    check_error(save_random(tmp_path, family, "cuda", torch.bfloat16, **settings | _SETTINGS.get(family, {})))
