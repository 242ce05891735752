"""The error of half-precision logits against float32, beside that of transformers."""

import pytest
import torch
from support.looped import THRESHOLDS, Oracle, save_looped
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
LOOPED = {
    "ouro-1.4b": {"num_hidden_layers": 2, "rms_norm_eps": 1e-6, "rope_theta": 1e6},
    "huginn-3.5b": {"n_layers_in_prelude": 1, "n_layers_in_recurrent_block": 1, "n_layers_in_coda": 1},
}


def check_error(folder, dtype=torch.bfloat16, **options):
    """On each path: prefill and decode, of one row, a few and many, short and past one split.

    A token that is sent to another expert outweighs many that are not, so each path is judged on many.
    Such tokens would also hide a small error in all the others, which the median shows.
    """
    exact, theirs = oracle(folder, "cuda"), oracle(folder, "cuda", dtype)
    llm = LLM(folder, device="cuda", dtype=dtype, kv_cache_tokens=8192, max_num_seqs=64, **options)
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
        "gemma3",
    ],
)
def test_bfloat16_error_of_every_family(tiny, name):
    check_error(tiny(name))


@pytest.mark.parametrize("name", ["granite-moe", "gpt-oss-mxfp4"])
def test_float16_error(tmp_path, name):
    """Every expert is chosen. In float16 so few choices differ that one of them would decide the result."""
    check_error(save_variant(name, tmp_path, num_local_experts=4, num_experts_per_tok=4), torch.float16)


@pytest.mark.parametrize("name", ["qwen3", "falcon-h1-biased", "gpt-oss-mxfp4"])
def test_bfloat16_error_when_deterministic(tiny, name):
    check_error(tiny(name), deterministic=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_bfloat16_error_of_gemmas_wide_heads(tmp_path, deterministic):
    folder = save_variant("gemma3", tmp_path, head_dim=256, max_position_embeddings=1024)
    check_error(folder, deterministic=deterministic)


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


@pytest.mark.parametrize("shape", [*(it for it in SHAPES if it not in LOOPED), "gpt-oss-20b-unpacked"])
def test_bfloat16_error_at_the_benchmarks_widths(tmp_path, shape):
    settings = {**SHAPES[shape.removesuffix("-unpacked")], "num_hidden_layers": 2, "vocab_size": 4096}
    if shape.endswith("-unpacked"):
        del settings["quantization_config"]
    family = settings.pop("model_type")
    check_error(save_random(tmp_path, family, "cuda", torch.bfloat16, **settings | _SETTINGS.get(family, {})))


@pytest.mark.parametrize("shape", LOOPED)
def test_bfloat16_error_of_looped_models_at_the_benchmarks_widths(tmp_path, shape):
    """Against the oracle in float32, beside the oracle in bf16. Both are given the engine's exits."""
    name = shape.partition("-")[0]
    settings = {**SHAPES[shape], **LOOPED[shape], "vocab_size": 512, "padded_vocab_size": 512}
    folder = save_looped(name, tmp_path, "cuda", torch.bfloat16, **settings)
    exact, theirs = Oracle(folder, "cuda"), Oracle(folder, "cuda", torch.bfloat16)
    llm = LLM(folder, device="cuda", dtype="bfloat16", kv_cache_tokens=1024, max_num_seqs=32)
    for lengths in ([150], [20, *[5] * 7], [3] * 32):
        for threshold in (None, THRESHOLDS[name]):
            prompts = random_prompts(*lengths, vocabulary=512, seed=threshold or 1)
            results = llm.generate(prompts, greedy(8, logprobs=20, exit_threshold=threshold))
            errors, same_exits = [], []
            for prompt, result in zip(prompts[:6], results, strict=False):
                output = result.outputs[0]
                given = prompt, output.token_ids, output.exit_depths
                rated = [[*it.items()][:20] for it in output.logprobs]
                tokens = torch.tensor([[token for token, _ in it] for it in rated], device="cuda")
                ours = torch.tensor([[rating.logprob for _, rating in it] for it in rated], device="cuda")
                truth, peer = (it.logits(*given).log_softmax(1).gather(1, tokens) for it in (exact, theirs))
                errors.append(torch.stack([ours - truth, peer - truth]))
                second = exact.generate(prompt, 2, exit_threshold=threshold)
                same_exits.append(second[0][0] != output.token_ids[0] or second[1] == output.exit_depths[:2])
            own, peers = torch.cat(errors, 1).norm(dim=(1, 2))
            print(
                f"{shape}, {len(prompts)} rows, threshold {threshold}: {own / peers:.2f} times the oracle's"
            )
            assert own <= 1.5 * peers
            assert sum(same_exits) >= len(same_exits) - 1
    assert llm.stats().replayed_steps == llm.stats().steps


def test_bfloat16_error_of_verification_at_the_benchmarks_width(tmp_path):
    settings = {**SHAPES["llama-3.2-1b"], "num_hidden_layers": 2, "vocab_size": 4096}
    folder = save_random(tmp_path, settings.pop("model_type"), "cuda", torch.bfloat16, **settings)
    exact, theirs = oracle(folder, "cuda"), oracle(folder, "cuda", torch.bfloat16)
    drafts = {"model": folder, "num_speculative_tokens": 4, "step_cost": 0}
    llm = LLM(folder, device="cuda", dtype="bfloat16", kv_cache_tokens=4096, speculative_config=drafts)
    for lengths in ([700], [3, 60, 150, 20]):
        prompts, errors = random_prompts(*lengths, vocabulary=4096), []
        for prompt, result in zip(prompts, llm.generate(prompts, greedy(60, logprobs=0)), strict=True):
            tokens = result.outputs[0].token_ids
            ours = torch.tensor(
                [it[token].logprob for it, token in zip(result.outputs[0].logprobs, tokens, strict=True)]
            )
            truth, peer = (
                oracle_logits(it, prompt, tokens).log_softmax(1)[range(60), tokens].cpu()
                for it in (exact, theirs)
            )
            errors.append(torch.stack([ours - truth, peer - truth]))
        own, peers = torch.cat(errors, 1).norm(dim=1)
        print(f"verification of {len(prompts)}: {own / peers:.2f} times transformers'")
        assert own <= 1.5 * peers
    assert llm.stats().accepted_tokens > 0.7 * llm.stats().drafted_tokens > 0
