"""Gemma 3 as it is published, and with the engine's features. `test_parity.py` has its plain decoding."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import (
    assert_replayed,
    edit_json,
    greedy,
    oracle,
    oracle_logits,
    random_prompts,
    record_logits,
    save_variant,
    tokens_of,
)
from support.scaling import as_another_device, assert_matches_the_oracle, fork_workers, load

from graphsafe import LLM, CheckpointError
from graphsafe.cache.state import Variants
from graphsafe.models.checkpoint import Checkpoint

_SMALL = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "vocab_size": 262_144}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 32_768}
_SMALL |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None, "sliding_window": 512}
_SMALL |= {"cache_implementation": "hybrid", "sliding_window_pattern": 6, "attn_logit_softcapping": None}
_SEEING = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
_SEEING |= {"mm_tokens_per_image": 256, "vision_config": {}, "eos_token_id": [1, 106]}
_4B = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024}
_4B |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny("gemma3"), tmp_path / "copy")


def outline(folder):
    return Checkpoint(folder).outline(torch.bfloat16)


@pytest.mark.parametrize(
    ("config", "parameters", "context"),
    [
        (
            _SMALL | {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18},
            268_098_176,
            32_768,
        ),
        (_SMALL | {"hidden_size": 1152, "intermediate_size": 6912}, 999_885_952, 32_768),
        (_SEEING | {"text_config": _4B}, 3_880_263_168, 131_072),
    ],
)
def test_the_published_configs_give_the_published_sizes(tmp_path, caplog, config, parameters, context):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, weights = outline(tmp_path)
    assert sum(it.view.numel() for it in weights._wanted.values()) == parameters
    assert model.context_length == context
    assert not caplog.records


@pytest.mark.parametrize("root", ["language_model.model.", "model.language_model."])
def test_the_text_part_of_a_multimodal_checkpoint_in_the_old_spelling(tiny, copy, caplog, root):
    text = json.loads((copy / "config.json").read_text())
    del text["rope_parameters"], text["layer_types"], text["architectures"]
    text |= {"rope_theta": 500, "rope_local_base_freq": 50, "sliding_window_pattern": 2}
    text["rope_scaling"] = _4B["rope_scaling"]
    (copy / "config.json").write_text(json.dumps(_SEEING | {"text_config": text, "torch_dtype": "float32"}))
    stored = load_file(tiny("gemma3") / "model.safetensors")
    tensors = {root + name.removeprefix("model."): it for name, it in stored.items()}
    tensors |= {f"{it}.weight": torch.ones(1) for it in ("vision_tower", "model.multi_modal_projector")}
    save_file(tensors, copy / "model.safetensors")
    assert_matches_the_oracle(load(copy, graphs="off"), "gemma3", tiny("gemma3"))
    assert Checkpoint(copy).config.eos_token_id == [1, 106]
    assert not [record for record in caplog.records if record.name == "graphsafe"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0 is not implemented"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0 is not implemented"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention=True is not implemented"),
        ({"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ({"hidden_activation": "mish"}, "hidden_activation 'mish'"),
        ({"rope_parameters": {"full_attention": {"mrope_section": [2, 6]}}}, "mrope_section"),
        ({"architectures": ["Gemma3TextForSequenceClassification"]}, "only gemma3_text's causal LM"),
        (_SEEING, "text_config"),
        (_SEEING | {"text_config": {}, "architectures": ["Gemma3ForSequenceClassification"]}, "causal LM"),
        (_SEEING | {"text_config": {}, "quantization_config": {"quant_method": "awq"}}, "'awq'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(copy, changes, cause):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        outline(copy)


def test_float16_is_refused(tiny):
    with pytest.raises(CheckpointError, match="overflow float16"):
        LLM(tiny("gemma3"), device="cpu", dtype="float16")


def test_prompts_share_state_only_if_every_rope_lets_them(copy):
    dynamic = {"rope_type": "dynamic", "factor": 2.0}
    long = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "factor": 8.0}
    long["original_max_position_embeddings"] = 32
    edit_json(copy / "config.json", rope_parameters={"full_attention": long})
    assert outline(copy).model.variants == Variants(32)
    edit_json(copy / "config.json", rope_parameters={"full_attention": long, "sliding_attention": dynamic})
    assert outline(copy).model.variants == Variants(32, longer_are_alike=False)


def test_the_error_in_bfloat16_is_near_that_of_transformers(device, tmp_path):
    """Stored in bf16, as published: a weight is then exact, and 1 plus it is not."""
    folder = save_variant("gemma3", tmp_path, dtype=torch.bfloat16)
    exact, theirs = oracle(folder, device), oracle(folder, device, torch.bfloat16)
    llm, prompts = LLM(folder, device=device, dtype="bfloat16"), random_prompts(2, 9, 25, 40)
    recorded = record_logits(llm)
    pairs = [*zip(prompts, tokens_of(llm.generate(prompts, greedy(8))), strict=True)]
    ours = torch.cat([torch.stack(recorded[tuple(it)]) for it in prompts])
    truth, peer = (torch.cat([oracle_logits(model, *it) for it in pairs]) for model in (exact, theirs))
    ratio = (ours - truth).norm() / (peer - truth).norm()
    print(f"{ratio:.2f} times transformers' error")
    assert ratio <= 1.5


def test_with_drafts(device, tiny):
    drafts = {"model": tiny("gemma3"), "num_speculative_tokens": 2, "step_cost": 0}
    llm = load(tiny("gemma3"), device, speculative_config=drafts)
    assert_matches_the_oracle(llm, "gemma3", tiny("gemma3"))
    assert llm.stats().accepted_tokens


def test_both_ropes_reach_another_device(device, tiny, monkeypatch):
    as_another_device(monkeypatch)
    main, other = ("cpu", "cpu:1") if device == "cpu" else ("cuda:0", "cpu")
    llm = load(tiny("gemma3"), main, device_map=f"0={main},1-2={other}")
    assert_matches_the_oracle(llm, "gemma3", tiny("gemma3"))
    assert_replayed(llm, 0.5)


def test_on_two_ranks(tiny, monkeypatch):
    fork_workers(monkeypatch)
    with load(tiny("gemma3"), tensor_parallel_size=2) as llm:
        assert_matches_the_oracle(llm, "gemma3", tiny("gemma3"))


def test_deterministic_results_do_not_depend_on_neighbours(device, tiny):
    options = {"dtype": "bfloat16", "deterministic": True, "enable_prefix_caching": False}
    llm, prompts = load(tiny("gemma3"), device, **options), random_prompts(11, 26)
    together, alone = (llm.generate(it, greedy(4, logprobs=3))[-1] for it in (prompts, prompts[1:]))
    assert together.outputs == alone.outputs
