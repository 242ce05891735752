"""Checkpoints as people have them, and as they break."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import edit_json, greedy, oracle, oracle_generate, random_prompts, tokens_of

from graphsafe import LLM, CheckpointError

(PROMPT,) = random_prompts(40)
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
NORM = "model.layers.1.input_layernorm.weight"


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda name="llama": shutil.copytree(tiny(name), tmp_path / "a módel [v2]")


def answer(folder, **options):
    return tokens_of(LLM(folder, device="cpu", **options).generate(PROMPT, greedy()))[0]


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def rewrite(folder, change):
    save_file(change(take_tensors(folder)), folder / "model.safetensors", {"format": "pt"})


def shard(folder):
    model = oracle(folder)
    model.save_pretrained(folder / "shards", max_shard_size="200KB")
    (folder / "model.safetensors").unlink()
    for path in (folder / "shards").glob("model*"):
        path.rename(folder / path.name)
    return sorted(folder.glob("model-*"))


def old_spellings(folder):
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
    gone = dict.fromkeys(
        ("rope_parameters", "dtype", "head_dim", "layer_types", "attention_bias", "mlp_bias"), ...
    )
    edit_json(folder / "config.json", rope_theta=int(theta), rope_scaling=rope, torch_dtype="float32", **gone)


def recode_config(folder, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")


def as_in_memory(folder):
    oracle(folder).save_pretrained(folder, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(folder / "model.safetensors"))


def unpacked_but_said_to_be_packed(folder):
    shutil.copy(folder / "unpacked/model.safetensors", folder)


def as_mamba_ssm_saves_it(folder):
    groups = json.loads((folder / "config.json").read_text())["n_groups"]
    mixer = {"layer": "Mamba2", "d_state": 24, "headdim": 24, "ngroups": groups, "bias": True}
    settings = {
        "d_model": 96,
        "n_layer": 2,
        "vocab_size": 250,
        "pad_vocab_size_multiple": 263,
        "ssm_cfg": mixer,
    }
    settings |= {
        "d_intermediate": 0,
        "attn_layer_idx": [],
        "attn_cfg": {},
        "rms_norm": True,
        "fused_add_norm": True,
    }
    (folder / "config.json").write_text(
        json.dumps({**settings, "tie_embeddings": False, "layer_norm_epsilon": 1e-3})
    )
    tensors = {name.replace("embeddings", "embedding"): it for name, it in take_tensors(folder).items()}
    torch.save(tensors, folder / "pytorch_model.bin")


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


SAME_MODEL = {
    "options that change nothing": (
        "llama",
        config(
            sliding_window=4096,
            num_beams=1,
            do_sample=False,
            is_llama_config=True,
            rope_interleaved=False,
            layer_types=["full_attention"] * 2,
        ),
    ),
    "falcon's layer types spelt out": ("falcon-h1", config(layer_types=["hybrid"] * 2)),
    "experts as in memory": ("qwen3-moe", as_in_memory),
    "granite's experts as in memory": ("granite-moe", as_in_memory),
    "unpacked, but said to be packed": ("gpt-oss-mxfp4", unpacked_but_said_to_be_packed),
    "packed, but not said to be": ("gpt-oss-mxfp4", config(quantization_config=...)),
    "mamba_ssm": ("mamba2", as_mamba_ssm_saves_it),
    "published mamba2 options": (
        "mamba2",
        config(
            rms_norm=True, norm_before_gate=True, intermediate_size=192, time_step_limit=[0.0, float("inf")]
        ),
    ),
    "published falcon options": (
        "falcon-h1",
        config(
            attn_layer_indices=None,
            mamba_use_mlp=True,
            mlp_expansion_factor=8,
            sliding_window=None,
            model_type=...,
        ),
    ),
    "published granite options": (
        "granite-moe",
        config(
            normalization_function="rmsnorm",
            layer_types=["mamba", "attention", "mamba"],
            init_method="mup",
            rope_scaling=None,
        ),
    ),
    "published gpt-oss options": (
        "gpt-oss",
        config(experts_per_token=3, initial_context_length=32, swiglu_limit=7.0),
    ),
    "published qwen options": (
        "qwen3-moe",
        config(num_experts=12, num_local_experts=..., max_window_layers=2),
    ),
    "sharded": ("llama", shard),
    "sharded, no index": ("llama", lambda it: (shard(it), (it / "model.safetensors.index.json").unlink())),
    "beside another format": ("llama", lambda it: (it / "consolidated.safetensors").write_bytes(b"other")),
    "pickled": ("opt", lambda it: torch.save(take_tensors(it), it / "pytorch_model.bin")),
    "float64": ("llama", lambda it: rewrite(it, lambda old: {n: t.double() for n, t in old.items()})),
    "no prefix": ("opt", lambda it: rewrite(it, lambda old: {n[6:]: t for n, t in old.items()})),
    "tied, both stored": ("qwen3", lambda it: rewrite(it, lambda old: {**old, HEAD: old[EMBEDDING].clone()})),
    "tied, head stored": ("qwen3", lambda it: rewrite(it, lambda old: {HEAD: old.pop(EMBEDDING), **old})),
    "wrongly said to be tied": ("llama", lambda it: edit_json(it / "config.json", tie_word_embeddings=True)),
    "old llama3 spellings": ("llama3-rope", old_spellings),
    "old yarn spellings": ("yarn-rope", old_spellings),
    "old window spellings": ("qwen2", lambda it: edit_json(it / "config.json", layer_types=...)),
    "no model_type": ("mistral", lambda it: edit_json(it / "config.json", model_type=...)),
    "no generation config": ("llama", lambda it: (it / "generation_config.json").unlink()),
    "byte order mark": ("llama", lambda it: recode_config(it, "utf-8-sig")),
    "utf-16": ("llama", lambda it: recode_config(it, "utf-16")),
}


@pytest.mark.parametrize("form", SAME_MODEL)
def test_other_forms_of_one_model_give_its_tokens(copy, tiny, form, caplog):
    name, change = SAME_MODEL[form]
    change(folder := copy(name))
    assert answer(folder) == answer(tiny(name))
    assert not [record for record in caplog.records if record.name == "graphsafe"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files_match_transformers(copy, dtype):
    rewrite(folder := copy(), lambda old: {name: tensor.to(dtype) for name, tensor in old.items()})
    assert answer(folder) == oracle_generate(oracle(folder), PROMPT, 12)[0]


def test_tensors_that_the_config_ignores_are_reported(copy, caplog):
    edit_json((folder := copy()) / "config.json", num_hidden_layers=1)
    answer(folder)
    assert "no use for 9 stored tensors" in caplog.text


def test_dummy_weights_need_only_the_config(copy):
    take_tensors(folder := copy())
    assert answer(folder, load_format="dummy") == answer(folder, load_format="dummy")


def only(name):
    def leave(folder):
        for path in folder.iterdir():
            path.unlink()
        (folder / name).write_text("{}")

    return leave


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the checkpoint's code was run",)


BROKEN = {
    "unknown architecture 'gpt9'.*llama, mamba2": config(model_type="gpt9"),
    "unknown architecture 'LlamaForSequenceClassif": config(architectures=["LlamaForSequenceClassification"]),
    f"lacks the tensor {NORM}": lambda it: rewrite(
        it, lambda old: {n: t for n, t in old.items() if n != NORM}
    ),
    f"lacks the tensor {HEAD}": lambda it: rewrite(
        it, lambda old: {n: t for n, t in old.items() if n != HEAD}
    ),
    rf"{NORM} has shape \[3\].*\[96\]": lambda it: rewrite(it, lambda old: {**old, NORM: torch.ones(3)}),
    "torch.int8; quantized": lambda it: rewrite(it, lambda old: {**old, NORM: old[NORM].char()}),
    "model.safetensors is truncated": lambda it: truncate(it / "model.safetensors"),
    "model-00002-of.* is truncated": lambda it: truncate(shard(it)[1]),
    "cannot open.*model-00002-of": lambda it: shard(it)[1].unlink(),
    "git lfs pull": lambda it: (it / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1"
    ),
    "holds more than tensors": lambda it: torch.save(
        {**take_tensors(it), "x": Trap()}, it / "pytorch_model.bin"
    ),
    "has no weights": take_tensors,
    "GGUF.*use the original": only("model-Q4_K_M.gguf"),
    "LoRA.*merge": only("adapter_config.json"),
    "'awq'.*use the model's original": config(quantization_config={"quant_method": "awq"}),
    "which no device holds": config(intermediate_size=2**62),
    "unknown architecture 'Mamba1'": config(d_model=96, ssm_cfg={}),
    "has no config.json": only("notes.txt"),
    "cannot read.*config.json": lambda it: truncate(it / "config.json"),
    "hidden_size must be a positive integer": config(hidden_size="96"),
    "4 key-value heads do not divide 6": config(num_key_value_heads=4),
    "RoPE type 'spiral'": config(rope_parameters={"rope_type": "spiral", "rope_theta": 1e4}),
    "factor": config(rope_parameters={"rope_type": "linear", "rope_theta": 1e4}),
    "hidden_act 'mish'": config(hidden_act="mish"),
    "generation defaults.*top_p": lambda it: edit_json(it / "generation_config.json", top_p=7),
    "cannot load the tokenizer": lambda it: (it / "tokenizer.json").write_text("{"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_checkpoint_gets_one_clear_line(copy, message):
    BROKEN[message](folder := copy())
    with pytest.raises(CheckpointError, match=message) as raised:
        LLM(folder, device="cpu")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("path", "message"),
    [("missing/folder", "neither a folder nor"), ("model.gguf", "GGUF"), ("config.json", "is a file")],
)
def test_a_wrong_path_gets_one_clear_line(tiny, path, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(tiny() / path)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "sliding_window", 8),
        ("llama", "rms_norm_eps", -1.0),
        ("llama", "is_causal", False),
        ("llama", "rope_pct", 0.25),
        ("llama", "layer_types", ["sliding_attention"] * 2),
        ("llama", "num_hidden_layers", 10**9),
        ("llama", "rope_parameters", {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 6]}),
        ("qwen2", "attention_bias", False),
        ("qwen3-moe", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3-moe", "swiglu_limit", 7.0),
        ("granite-moe", "mamba_rms_norm", False),
        ("falcon-h1", "mamba_use_mlp", False),
        ("falcon-h1", "attn_layer_indices", [0]),
        ("falcon-h1", "ssm_multipliers", [1.0, 2.0]),
        ("falcon-h1", "key_multiplier", None),
        ("falcon-h1", "mamba_n_groups", 3),
        ("falcon-h1", "mamba_d_conv", 17),
        ("falcon-h1", "time_step_limit", [1.0, 0.5]),
        ("granite-moe", "position_embedding_type", "alibi"),
        ("granite-moe", "normalization_function", "layernorm"),
        ("granite-moe", "layer_types", ["mamba", "sliding_attention", "mamba"]),
        ("granite-moe", "logits_scaling", 0),
        ("mamba2", "rms_norm", False),
        ("mamba2", "state_size", 0),
        ("qwen3-moe", "shared_expert_intermediate_size", 64),
        ("qwen3-moe", "scoring_func", "sigmoid"),
        ("qwen3-moe", "num_experts_per_tok", 13),
        ("qwen3-moe", "decoder_sparse_step", 0),
        ("gpt-oss", "hidden_act", "gelu"),
        ("gpt-oss", "experts_per_token", 2),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(copy, name, option, value):
    config(**{option: value})(folder := copy(name))
    with pytest.raises(CheckpointError, match="mrope_section" if option == "rope_parameters" else option):
        LLM(folder, device="cpu")


def test_an_option_that_nobody_knows_is_named(copy, caplog):
    config(wobble=False, unsloth_fixed=True)(folder := copy())
    answer(folder)
    assert "mean nothing for llama: ['wobble']" in caplog.text


def test_mxfp4_is_only_for_gpt_oss_and_only_in_bytes(copy, tiny, tmp_path):
    rewrite(folder := copy("gpt-oss-mxfp4"), lambda old: {n: t.float() for n, t in old.items()})
    with pytest.raises(
        CheckpointError, match=r"gate_up_proj_blocks is torch\.float32, and must be torch\.uint8"
    ):
        LLM(folder, device="cpu")
    config(quantization_config={"quant_method": "mxfp4"})(
        other := shutil.copytree(tiny("qwen3-moe"), tmp_path / "other")
    )
    with pytest.raises(CheckpointError, match="'mxfp4', which is not supported for qwen3_moe"):
        LLM(other, device="cpu")
