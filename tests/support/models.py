"""Small random checkpoints that transformers builds and saves, and transformers as the oracle for them."""

import json
import os
import random
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from graphsafe import SamplingParams

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 263
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
_SIZES |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_GATED = {"intermediate_size": 160, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
_ORIGINAL = {"original_max_position_embeddings": 32}
_HALF_WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


VARIANTS = {
    "llama": ("llama", _rope("default")),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-wide-heads": ("llama", {"head_dim": 40, "num_key_value_heads": 6, "hidden_act": "gelu_new"}),
    "llama3-rope": (
        "llama",
        _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    ),
    "linear-rope": ("llama", _rope("linear", factor=4.0)),
    "dynamic-rope": ("llama", {**_rope("dynamic", factor=8.0), "max_position_embeddings": 24}),
    "yarn-rope": ("qwen2", _rope("yarn", factor=8.0, **_ORIGINAL)),
    "long-rope": (
        "llama",
        _rope("longrope", short_factor=[1.5] * 8, long_factor=[5.0] * 8, factor=8.0, **_ORIGINAL),
    ),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", _HALF_WINDOWED),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True, **_HALF_WINDOWED}),
    "opt": ("opt", {"ffn_dim": 160}),
    "opt-norms-after": ("opt", {"ffn_dim": 160, "do_layer_norm_before": False, "word_embed_proj_dim": 48}),
    "opt-bare": (
        "opt",
        {
            "ffn_dim": 160,
            "enable_bias": False,
            "layer_norm_elementwise_affine": False,
            "activation_function": "gelu",
            "tie_word_embeddings": False,
        },
    ),
}


def random_model(config):
    """Every weight is away from its default, and large enough for attention to matter."""
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.data.normal_(0, 1.5 * weight.shape[1] ** -0.5, generator=generator)
        else:
            weight.data.normal_(float(name.endswith("weight")), 0.2, generator=generator)
    return model


def save_variant(name, folder):
    family, settings = VARIANTS[name]
    config = AutoConfig.for_model(family, **{**_SIZES, **({} if family == "opt" else _GATED), **settings})
    random_model(config).save_pretrained(folder)
    return folder


def real_weight_cut(folder):
    """Six layers of SmolLM2 with the first 8,192 tokens, which is small enough to copy to an offline GPU."""
    if ready := os.environ.get("GRAPHSAFE_TEST_CUT"):
        return Path(ready)
    whole = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    whole.model.layers = whole.model.layers[:6]
    whole.config.num_hidden_layers = 6
    whole.resize_token_embeddings(8192)
    whole.save_pretrained(folder)
    return folder


def oracle(folder, device="cpu", dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()


def oracle_generate(model, prompt, new_tokens, **options):
    """transformers' greedy tokens, and the logprob of each."""
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens,
        return_dict_in_generate=True, output_logits=True, **options,
    )  # fmt: skip
    tokens = output.sequences[0, len(prompt) :]
    return tokens.tolist(), torch.cat(output.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0].tolist()


def random_prompts(*lengths, vocabulary=VOCABULARY, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(3, vocabulary) for _ in range(length)] for length in lengths]


def greedy(max_tokens=12, **options):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, **options})


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def device_step(llm):
    return llm._loop.runner.step


def poison(llm):
    """Fill all that the engine has not written yet with NaN, so that reading it shows."""
    step = device_step(llm)
    for tensor in (*step.state, step.logits, step.bias):
        tensor.fill_(float("nan"))
    step.occurrences.fill_(7)
    return llm


def edit_json(path, **changes):
    """A value of `...` removes the key."""
    content = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({name: value for name, value in content.items() if value is not ...}))
