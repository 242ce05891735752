"""Ouro and Huginn as they are published."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.looped import Oracle, save_looped
from support.models import edit_json, greedy, tokens_of
from support.tokenizers import byte_tokenizer

from graphsafe import LLM, CheckpointError
from graphsafe.bench.shapes import SHAPES
from graphsafe.models.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("name", "parameters"), [("ouro-1.4b", 1_434_652_673), ("huginn-3.5b", 3_564_976_800)]
)
def test_the_shapes_have_the_published_counts(tmp_path, name, parameters):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
    _, weights = Checkpoint(tmp_path).outline(torch.bfloat16)
    assert sum(it.view.numel() for it in weights._wanted.values()) == parameters


@pytest.mark.parametrize("name", ["ouro", "huginn"])
def test_a_published_layout_loads_without_a_warning_or_its_code(tmp_path, caplog, name):
    folder = save_looped(name, tmp_path)
    for module in ("modeling_ouro", "raven"):
        (folder / f"{module}.py").write_text("raise SystemExit('its code was run')")
    byte_tokenizer().save_pretrained(folder)
    expected = Oracle(folder).generate([5, 6], 4)[0]
    if name == "huginn":  # In shards, with the tied head stored too, and the other spelling of its heads.
        tensors = load_file(folder / "model.safetensors")
        (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
        save_file(
            {"lm_head.weight": tensors["transformer.wte.weight"]}, folder / "model-00002-of-00002.safetensors"
        )
        shards = dict.fromkeys(tensors, "model-00001-of-00002.safetensors")
        shards["lm_head.weight"] = "model-00002-of-00002.safetensors"
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        edit_json(
            folder / "config.json",
            n_heads=...,
            num_attention_heads=3,
            head_dim=24,
            effective_expected_depth=7,
        )
    assert tokens_of(LLM(folder, device="cpu").generate([5, 6], greedy(4))) == [expected]
    assert not caplog.records


def test_huginn_ignores_llamas_settings_as_its_own_code_does(tmp_path, caplog):
    scaling = {"rope_type": "linear", "factor": 8}
    folder = save_looped("huginn", tmp_path, rope_scaling=scaling, hidden_act="relu")
    expected = Oracle(folder).generate([5, 6], 8)[0]
    assert tokens_of(LLM(folder, device="cpu").generate([5, 6], greedy(8))) == [expected]
    assert "hidden_act" in caplog.text


def test_huginn_is_published_in_float32_and_runs_in_bfloat16_on_a_gpu(device, tiny):
    assert LLM(tiny("huginn"), device=device).dtype == (torch.float32 if device == "cpu" else torch.bfloat16)


@pytest.mark.parametrize(("name", "marker"), [("ouro", "<|im_end|>"), ("huginn", "<|end_turn|>")])
def test_the_end_of_a_turn_stops_it_though_the_config_names_another_token(tmp_path, name, marker):
    folder, tokenizer = save_looped(name, tmp_path, vocab_size=300, padded_vocab_size=300), byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": [marker]})
    tokenizer.save_pretrained(folder)
    end = tokenizer.convert_tokens_to_ids(marker)
    (result,) = LLM(folder, device="cpu").generate("hi", greedy(ignore_eos=False, logit_bias={end: 100}))
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([end], "stop")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("ouro", {"total_ut_steps": 0}, "total_ut_steps must be an integer from 1 to 256"),
        ("ouro", {"early_exit_threshold": "high"}, "early_exit_threshold"),
        ("ouro", {"use_weighted_exit": True}, "use_weighted_exit=True is not implemented"),
        (
            "ouro",
            {"use_sliding_window": True, "sliding_window": 8},
            "sliding_window=8 is not implemented for ouro",
        ),
        ("ouro", {"early_exit_step": 1}, "early_exit_step is not implemented"),
        ("huginn", {"injection_type": "add"}, "injection_type='add' is not implemented"),
        ("huginn", {"n_heads": 5}, "n_heads=5 does not divide n_embd=72"),
        ("huginn", {"n_embd": "72"}, "n_embd must be an integer"),
        ("huginn", {"n_layers_in_coda": 2}, "lacks the tensor transformer.coda.1"),
        ("huginn", {"mean_recurrence": 10**9}, "mean_recurrence"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, changes, cause):
    edit_json(save_looped(name, tmp_path) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        LLM(tmp_path, device="cpu")
