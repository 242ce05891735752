"""Small random checkpoints that transformers builds and saves, and transformers as the oracle for them."""

import inspect
import json
import os
import random
import weakref
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.mamba2 import modeling_mamba2

from graphsafe import SamplingParams
from support.looped import CONFIGS, save_looped

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 263
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
_SIZES |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_GATED = {"intermediate_size": 160, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
_ORIGINAL = {"original_max_position_embeddings": 32}
_HALF_WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
_GEMMA3 = {
    "head_dim": 32, "query_pre_attn_scalar": 21, "sliding_window": 20, "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
    },
}  # fmt: skip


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
    "gemma3": ("gemma3_text", _GEMMA3),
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


# Older transformers norm all of a mixer's groups together, unlike the published models.
_GROUPS = 2 if "group_size" in inspect.getsource(modeling_mamba2) else 1
CHUNK = 16
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 24, "mamba_chunk_size": CHUNK}
_FALCON = {
    **_MAMBA, **_rope("default"), "mamba_d_ssm": 160, "head_dim": 32, "embedding_multiplier": 5.6,
    "lm_head_multiplier": 0.7, "key_multiplier": 0.6, "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.9, "ssm_in_multiplier": 1.25, "ssm_out_multiplier": 0.8,
    "mlp_multipliers": [0.85, 0.55], "ssm_multipliers": [0.75, 1.1, 0.65, 1.3, 0.5],
}  # fmt: skip
_GRANITE = {
    **_MAMBA, "layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3,
    "shared_intermediate_size": 72, "embedding_multiplier": 3, "logits_scaling": 1.5,
    "residual_multiplier": 0.7, "attention_multiplier": 0.15, "tie_word_embeddings": True,
}  # fmt: skip
_GRANITE_EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 40}
_MAMBA2 = {"num_heads": 8, "head_dim": 24, "state_size": 24, "chunk_size": CHUNK, "layer_norm_epsilon": 1e-3}
_QWEN_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "head_dim": 32}
_GPT_OSS = {
    "num_local_experts": 12, "num_experts_per_tok": 3, "head_dim": 32, "sliding_window": 20,
    **_rope("yarn", factor=8.0, truncate=False, **_ORIGINAL),
}  # fmt: skip
RECURRENT = {
    "falcon-h1": ("falcon_h1", _FALCON),
    "falcon-h1-biased": (
        "falcon_h1",
        {
            **_FALCON,
            **dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), True),
            "mamba_rms_norm": True,
            "mamba_n_groups": 2,
            "mamba_d_conv": 3,
            "mamba_conv_bias": False,
        },
    ),
    "granite-moe": ("granitemoehybrid", {**_GRANITE, **_GRANITE_EXPERTS, "position_embedding_type": "nope"}),
    "granite-dense": (
        "granitemoehybrid",
        {**_GRANITE, "num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    ),
    "mamba2": ("mamba2", {**_MAMBA2, "n_groups": _GROUPS, "use_bias": True}),
}
WITH_EXPERTS = {
    "granite-moe": RECURRENT["granite-moe"],
    "qwen3-moe": ("qwen3_moe", {**_QWEN_EXPERTS, "norm_topk_prob": True}),
    "qwen3-moe-half-dense": ("qwen3_moe", {**_QWEN_EXPERTS, "mlp_only_layers": [0]}),
    "gpt-oss": ("gpt_oss", _GPT_OSS),
    "gpt-oss-mxfp4": ("gpt_oss", {**_GPT_OSS, "quantization_config": {"quant_method": "mxfp4"}}),
}
_ALL = VARIANTS | RECURRENT | WITH_EXPERTS


def random_model(config, device="cpu"):
    """Every weight is away from its default, and large enough for attention to matter."""
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith(("dt_bias", "A_log")):  # Some heads forget within a token, and some remember all.
            weight.data.normal_(-1, 1.5, generator=generator)
        elif config.model_type.startswith("gemma3") and weight.ndim == 1:  # Its norms add 1.
            weight.data.normal_(0, 0.2, generator=generator)
        elif weight.ndim == 1 or name.endswith("bias"):
            weight.data.normal_(float(name.endswith(("weight", ".D", "sinks"))), 0.2, generator=generator)
        else:  # gpt-oss stores its experts transposed, and they need large values to reach its limit.
            oss = config.model_type == "gpt_oss" and weight.ndim == 3
            gain = (4 if "gate_up" in name else 0.15) if oss else 1.5
            weight.data.normal_(0, gain * (weight.shape[1 if oss else -1] or 1) ** -0.5, generator=generator)
    return model


def save_random(folder, family, device="cpu", dtype=torch.float32, **settings):
    """For MXFP4, the folder `unpacked` within it holds the same model as transformers unpacks it."""
    quantization = settings.pop("quantization_config", None)
    model = random_model(AutoConfig.for_model(family, **settings), device).to(dtype)
    if not quantization:
        model.save_pretrained(folder)
        return folder
    generator, tensors = torch.Generator(device).manual_seed(1), model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        weight = tensors.pop(name)
        experts, inputs, outputs = weight.shape
        options = {"generator": generator, "dtype": torch.uint8, "device": device}
        middle = 127 + round((weight.std() / 4).log2().item())
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), **options)
        scales = torch.randint(middle - 1, middle + 2, blocks.shape[:-1], **options)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
    model.save_pretrained(folder / "unpacked")
    save_file(tensors, folder / "model.safetensors")
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=quantization)
    return folder


def save_variant(name, folder, **changes):
    if name in CONFIGS:
        return save_looped(name, folder, **changes)
    family, settings = _ALL[name]
    sizes = {**_SIZES, **({} if family == "opt" else _GATED)}
    if family == "mamba2":
        sizes = {
            name: size for name, size in _SIZES.items() if "attention" not in name and "position" not in name
        }
    return save_random(folder, family, **{**sizes, **settings, **changes})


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
    folder = unpacked if (unpacked := Path(folder, "unpacked")).exists() else folder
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
    return llm._driver.loop.runner.step


def holds_nothing(llm):
    stats = llm.stats()
    free = (stats.free_pages, stats.free_slots) == (stats.total_pages, stats.total_slots)
    return free and not stats.running and not stats.waiting


def assert_replayed(llm, on_a_cpu=0.7):
    """A CPU observes the first step of each bucket."""
    stats = llm.stats()
    assert stats.graphs.fallbacks == ()
    assert stats.replayed_steps >= stats.steps * (1 if llm.device.type == "cuda" else on_a_cpu) > 0


def record_logits(llm):
    """From now on, a dict from each sequence's prompt to the logits of every token that is sampled for it."""
    runner, recorded = llm._driver.loop.runner, {}

    def launch(plan):
        launched = type(runner).launch(runner, plan)
        for logits, row in zip(runner.step.logits[: len(plan.rows)].clone(), plan.rows, strict=True):
            if row.samples:
                prompt = tuple(row.sequence.token_ids[: row.sequence.prompt_length])
                recorded.setdefault(prompt, []).append(logits)
        return launched

    runner.launch = launch
    return recorded


def oracle_logits(model, prompt, tokens):
    """Of each of the tokens, from one pass with no cache."""
    ids = torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)
    return model(ids, use_cache=False).logits[0, len(prompt) - 1 :].float()


def poison(llm, *, retries=False):
    """Fill all that the engine has not written yet with NaN, so that reading it shows.

    The engine's second try after NaN from the prefix cache would hide that, so it is off unless asked for.
    """
    step, loop = device_step(llm), weakref.proxy(llm._driver.loop)

    def give_up(completion):
        completion.end_unsampled("it read poison")
        loop._settle([completion])

    if not retries:
        loop._queue_again = give_up
    for tensor in (*step.state.values(), step.logits, step.hidden, step.bias):
        tensor.fill_(float("nan"))
    step.occurrences.fill_(7)
    return llm


def spoil_token(folder, token):
    """Its embedding becomes NaN, and so do the logits of whatever has it. The head must not be tied."""
    tensors = load_file(folder / "model.safetensors")
    (name,) = (it for it in tensors if "embed" in it)
    tensors[name][token] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def edit_json(path, **changes):
    """A value of `...` removes the key."""
    content = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({name: value for name, value in content.items() if value is not ...}))
