"""`accelerate`, against the same model's unaccelerated `generate`."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support.models import SMOLLM2, random_model

from graphsafe import InputError, accelerate
from graphsafe.hf import accelerator

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 64}
TOKENS = {"vocab_size": 90, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1}
WHISPER |= {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
}
CONFIGS = {
    "llama": {**SIZES, "num_key_value_heads": 2},
    "mistral": {**SIZES, "num_key_value_heads": 2, "sliding_window": 6},
    "gemma2": {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6},
    "gemma": {
        **SIZES,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "sliding_window": 6,
    },  # Only its cache slides.
    "opt": {"hidden_size": 32, "ffn_dim": 64, "num_attention_heads": 2, "num_hidden_layers": 2},
    "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 2},
    "t5": {
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 64,
        "num_heads": 2,
        "num_layers": 2,
        "decoder_start_token_id": 0,
    },
    "whisper": {**WHISPER, "begin_suppress_tokens": None},
}


def pair(kind, device, **options):
    config = transformers.AutoConfig.for_model(kind, **TOKENS, **CONFIGS[kind])
    special = {"t5": transformers.AutoModelForSeq2SeqLM, "whisper": transformers.AutoModelForSpeechSeq2Seq}
    plain = (special[kind].from_config(config) if kind in special else random_model(config)).to(device).eval()
    return accelerate(copy.deepcopy(plain), **options), plain


def prompt(kind, device, length, rows=1):
    if kind == "whisper":
        return {"input_features": torch.randn(rows, 8, 20, device=device)}
    ids = torch.randint(3, 90, (rows, length), device=device)
    mask = torch.arange(length, device=device) >= torch.arange(rows, device=device)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def check(ours, theirs, inputs, new_tokens=8, **options):
    outputs = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        outputs.append(
            model.generate(**inputs, **lengths, return_dict_in_generate=True, output_logits=True, **options)
        )
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, rtol=1e-3, atol=1e-3)
    return outputs


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 3}], ids=["greedy", "sampled", "beams"]
)
def test_decode_steps_replay_with_the_same_tokens(device, kind, options):
    ours, theirs = pair(kind, device, strict=True)
    for length in (9, 1, 30, 4):
        check(ours, theirs, prompt(kind, device, length), **options)
    with torch.inference_mode():
        check(ours, theirs, prompt(kind, device, 5, rows=3), **options)
    stats = ours.graphsafe.stats()
    assert (stats.calls, stats.captures) == (5 * 7, 2)
    assert stats.replays >= 5 * 7 - 3


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_captures_are_bounded_over_100_requests(device, kind):
    (ours, theirs), draw = pair(kind, device, strict=True), random.Random(0)
    for _ in range(100):
        check(ours, theirs, prompt(kind, device, draw.randint(1, 250)), draw.randint(2, 5))
    stats = ours.graphsafe.stats()
    assert stats.captures <= 3
    assert stats.replays >= stats.calls - 4


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_returned_cache_is_the_callers_own_and_can_be_continued(device, kind, monkeypatch):
    ours, theirs = pair(kind, device, strict=True, verify=True)
    monkeypatch.setattr(accelerator, "_MAX_HEADROOM", 1)
    first = check(ours, theirs, prompt(kind, device, 120), 12)  # It outgrows its first buffers.
    check(ours, theirs, prompt(kind, device, 200))
    caches = [output.past_key_values for output in first]
    torch.testing.assert_close(
        *([(it.keys, it.values) for it in cache.layers] for cache in caches), rtol=1e-3, atol=1e-3
    )
    later = [
        model.generate(first[0].sequences, past_key_values=cache, max_new_tokens=6)
        for model, cache in zip((ours, theirs), caches, strict=True)
    ]
    assert torch.equal(*later)


@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "static"},
        {"guidance_scale": 1.5},
        {"prompt_lookup_num_tokens": 2},
        {"output_hidden_states": True},
        {"use_cache": False},
    ],
    ids=str,
)
def test_other_ways_to_generate(device, options):
    ours, theirs = pair("llama", device, strict=True)
    theirs.generation_config.disable_compile = True
    for _ in range(2):
        check(ours, theirs, prompt("llama", device, 6), **options)
    stats = ours.graphsafe.stats()
    assert (stats.captures <= 2, stats.replays > 0) == (True, options.get("use_cache", True))
    assert not hasattr(ours, "_compiled_call")


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_running_ahead_leaves_no_trace_in_tokens_draws_or_streams(device, kind):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    (ours, theirs), inputs, outcomes = pair(kind, device, strict=True), prompt(kind, device, 5), []
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 60, "eos_token_id": list(range(2, 20))}
    for model in (ours, theirs):
        torch.manual_seed(0)
        streamer = Streamer()
        answers = [model.generate(**inputs, **options, streamer=streamer).tolist() for _ in range(6)]
        outcomes.append((answers, [it if it is None else it.tolist() for it in streamer]))
    assert outcomes[0] == outcomes[1]
    needed = sum(len(answer[0]) - (5 if kind == "llama" else 1) - 1 for answer in answers)
    assert ours.graphsafe.stats().calls == needed + (6 if device == "cuda" else 0)


def test_what_has_no_fixed_shape_falls_back_by_name(device):
    ours, theirs = pair("llama", device)
    for model in (ours, theirs):
        model.set_attn_implementation("eager")
    found, expected = check(ours, theirs, prompt("llama", device, 4), output_attentions=True)
    torch.testing.assert_close(found.attentions, expected.attentions)
    assert "output_attentions asks" in ours.graphsafe.explain()


def test_recurrent_caches_and_models_that_fail_on_fixed_buffers_fall_back_by_name():
    mamba = random_model(transformers.MambaConfig(**TOKENS, hidden_size=16, num_hidden_layers=1))
    ours, theirs = pair("llama", "cpu")

    def only_growing(module, args, kwargs):
        if any(getattr(it, "is_compileable", False) for it in kwargs.values()):
            raise RuntimeError("wrong size")

    ours.model.register_forward_pre_hook(only_growing, with_kwargs=True)
    for model, plain, text in (
        (accelerate(copy.deepcopy(mamba)), mamba, "H27"),
        (ours, theirs, "wrong size"),
    ):
        check(model, plain, prompt("llama", "cpu", 4))
        assert (model.graphsafe.stats().captures, text in model.graphsafe.explain()) == (0, True)


def test_changed_weights_copies_threads_and_removal(device):
    ours, theirs = pair("llama", device)
    inputs = [prompt("llama", device, length) for length in range(3, 11)]
    check(ours, theirs, inputs[0])
    twin, plain_twin = copy.deepcopy(ours), copy.deepcopy(theirs)
    for model in (ours, theirs):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    check(twin, plain_twin, inputs[0])
    assert twin.graphsafe.stats().replays > 0
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda given: ours.generate(**given, max_new_tokens=12).tolist(), inputs))
    assert found == [theirs.generate(**given, max_new_tokens=12).tolist() for given in inputs]
    assert accelerate(ours) is ours
    ours.graphsafe.remove()
    assert not {"forward", "generate", "graphsafe"} & vars(ours).keys()


def test_what_cannot_be_accelerated_is_refused():
    with pytest.raises(InputError, match="can generate"):
        accelerate(torch.nn.Linear(2, 2))
    for options in ({"borrow": True}, {"max_graphs": 0}):
        with pytest.raises(InputError, match=next(iter(options))):
            pair("llama", "cpu", **options)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("CausalLM", SMOLLM2),
        ("CausalLM", "distilbert/distilgpt2"),
        ("Seq2SeqLM", "google-t5/t5-small"),
        ("SpeechSeq2Seq", "openai/whisper-tiny"),
    ],
)
def test_real_weights(kind, name):
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)
    if kind == "SpeechSeq2Seq":
        listen = transformers.AutoFeatureExtractor.from_pretrained(name)
        tones = [(torch.arange(16_000.0 * seconds) ** 1.3 / 300).sin().numpy() for seconds in (1, 2, 5)]
        inputs = [
            {**listen(tone, sampling_rate=16_000, return_tensors="pt"), "language": "en"} for tone in tones
        ]
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        texts = [
            "Hello",
            "translate English to German: The sky is blue.",
            "summarize: " + "Rivers run to the sea. " * 12,
        ]
        inputs = [tokenizer(it, return_tensors="pt") for it in texts]
    options = {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12}
    expected = [model.generate(**given, **options).tolist() for given in inputs]
    accelerate(model, strict=True)
    assert [model.generate(**given, **options).tolist() for given in inputs] == expected
    stats = model.graphsafe.stats()
    assert (stats.captures <= 2, stats.replays >= 3 * 11 - 3) == (True, True)
