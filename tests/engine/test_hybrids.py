"""Recurrent state and experts against transformers, in float32, with NaN in whatever is free."""

from itertools import product

import pytest
import torch
from support.models import (
    CHUNK,
    RECURRENT,
    WITH_EXPERTS,
    assert_replayed,
    device_step,
    greedy,
    holds_nothing,
    oracle,
    oracle_generate,
    oracle_logits,
    poison,
    random_prompts,
    record_logits,
    save_variant,
    tokens_of,
)

from graphsafe import LLM
from graphsafe.cache.state import KVPlane
from graphsafe.engine.buckets import StepShape

NAMES = list(RECURRENT | WITH_EXPERTS)
FAMILIES = "falcon-h1", "granite-moe", "mamba2", "qwen3-moe", "gpt-oss"


def poison_what_returns(allocator, tensors):
    def give_back(numbers):
        for tensor in tensors:
            tensor[numbers] = torch.nan
        type(allocator).give_back(allocator, numbers)

    allocator.give_back = give_back


class Checked:
    """An engine whose every sampled logit is compared with transformers'."""

    def __init__(self, folder, device, **options):
        options = {"kv_cache_tokens": 1024, "max_num_seqs": 16, **options}
        self.llm = poison(LLM(folder, device=device, dtype="float32", **options))
        self.oracle, self.recorded = oracle(folder, device), record_logits(self.llm)
        cache, state = self.llm._driver.loop._scheduler.cache, device_step(self.llm).state
        poison_what_returns(
            cache.pages, [it.transpose(0, 1) for spec, it in state.items() if isinstance(spec, KVPlane)]
        )
        poison_what_returns(cache.slots, [it for spec, it in state.items() if not isinstance(spec, KVPlane)])

    def check(self, prompt, tokens, copies=1):
        expected = oracle_logits(self.oracle, prompt, tokens)
        assert tokens == expected.argmax(1).tolist()
        found = torch.stack(self.recorded.pop(tuple(prompt)))
        torch.testing.assert_close(found, expected.repeat_interleave(copies, 0), atol=5e-4, rtol=1e-4)

    def generate(self, prompts, new_tokens=6):
        found = tokens_of(self.llm.generate(prompts, greedy(new_tokens)))
        for prompt, tokens in zip(prompts, found, strict=True):
            self.check(prompt, tokens)
        return found

    def check_replays(self):
        assert_replayed(self.llm)
        assert holds_nothing(self.llm)


@pytest.mark.parametrize("name", NAMES)
def test_prompts_round_the_convolution_and_the_chunks(device, tiny, name):
    engine = Checked(tiny(name), device)
    prompts = random_prompts(1, 2, 3, 4, 5, CHUNK - 1, CHUNK, CHUNK + 1, 63, 64, 65, 129)
    alone = [engine.generate([prompt])[0] for prompt in prompts]
    assert engine.generate(prompts) == alone
    assert alone[:2] == [oracle_generate(engine.oracle, prompt, 6)[0] for prompt in prompts[:2]]
    engine.check_replays()


@pytest.mark.parametrize(
    ("name", "graphs"), [*product(NAMES, ["full"]), *product(FAMILIES, ["piecewise", "off"])]
)
def test_a_one_token_prompt_alone_six_times_over_and_among_decodes(device, tiny, name, graphs):
    engine, hello = Checked(tiny(name), device, graphs=graphs), [7]
    llm, (expected,) = engine.llm, engine.generate([hello])
    assert [engine.generate([hello]) for _ in range(5)] == [[expected]] * 5
    assert tokens_of(llm.generate([hello] * 6, greedy(6))) == [expected] * 6
    engine.check(hello, expected, copies=6)
    running = [(prompt, llm.stream(prompt, greedy(24))) for prompt in random_prompts(5, 20)]
    first = [next(stream).token_ids for _, stream in running]
    assert [engine.generate([hello]) for _ in range(2)] == [[expected]] * 2
    for (prompt, stream), tokens in zip(running, first, strict=True):
        engine.check(prompt, tokens + [token for delta in stream for token in delta.token_ids])
    assert sum(llm.stats().steps_by_kind["mixed"]) == 3
    if graphs != "off":
        engine.check_replays()


@pytest.mark.parametrize(
    ("step_tokens", "graphs"), [(1, "full"), (2, "off"), (3, "piecewise"), (7, "full"), (17, "full")]
)
@pytest.mark.parametrize("name", NAMES)
def test_any_chunking_with_reused_slots_and_preemption(device, tiny, name, step_tokens, graphs):
    options = {"max_num_batched_tokens": step_tokens, "max_num_seqs": 3, "kv_cache_tokens": 48}
    engine = Checked(tiny(name), device, graphs=graphs, **options)
    engine.generate(random_prompts(15, 18, 1, 2, 14), 10 if step_tokens == 1 else 18)
    assert engine.llm.stats().preemptions or step_tokens == 1
    if graphs != "off":
        engine.check_replays()


@pytest.mark.parametrize("name", ["falcon-h1", "granite-moe", "gpt-oss-mxfp4"])
def test_every_graph_mode_gives_the_same_bits(device, tiny, name):
    def run(graphs):
        llm = LLM(tiny(name), device=device, dtype="bfloat16", graphs=graphs, max_num_batched_tokens=32)
        return [
            llm.generate(random_prompts(40, 1, 33), greedy(6, logprobs=5, prompt_logprobs=1))
            for _ in range(2)
        ]

    assert run("full") == run("piecewise") == run("off")


@pytest.mark.parametrize("name", ["falcon-h1", "granite-moe", "gpt-oss"])
def test_padding_touches_no_state_and_reaches_no_expert(device, tiny, name):
    """Padding is token 0. Here it is NaN, which would show in any row that it reached."""
    engine = Checked(tiny(name), device)
    step = device_step(engine.llm)
    vocabulary = step.model.vocabulary
    object.__setattr__(vocabulary, "table", vocabulary.table.clone())  # The head may share it.
    vocabulary.table[0] = torch.nan
    for _ in range(2):
        engine.generate(random_prompts(1, 7, 2))  # Three rows in four, and ten tokens in sixteen.
    assert [sum(loads) for loads in engine.llm.expert_loads()] == [2 * (10 + 3 * 5) * 3] * len(
        step.model.expert_loads
    )

    stream = engine.llm.stream(random_prompts(9)[0], greedy(30))
    next(stream)
    before = {spec: tensor.clone() for spec, tensor in step.state.items()}
    with torch.inference_mode():
        step.plans["finish"].zero_()
        for shape in (StepShape(True, 4, 4), StepShape(False, 16, 8)):
            step.run("finish", shape)
    for spec, tensor in step.state.items():
        owned = (slice(None), slice(1, None)) if isinstance(spec, KVPlane) else slice(1, None)
        assert torch.equal(tensor[owned].nan_to_num(7), before[spec][owned].nan_to_num(7))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("falcon-h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 4}),
        (
            "falcon-h1",
            {"mamba_d_ssm": None, "hidden_act": "gelu", "mamba_d_conv": 6, "tie_word_embeddings": True},
        ),
        ("granite-moe", {"time_step_limit": (0.1, 0.4), "attention_bias": True, "mamba_proj_bias": True}),
        ("granite-moe", {"layer_types": ["attention"] * 3, "shared_intermediate_size": 0}),
        ("mamba2", {"residual_in_fp32": False, "use_conv_bias": False, "conv_kernel": 2, "n_groups": 1}),
        (
            "qwen3-moe",
            {
                "decoder_sparse_step": 2,
                "use_sliding_window": True,
                "sliding_window": 9,
                "attention_bias": True,
            },
        ),
        ("gpt-oss", {"swiglu_limit": 2.5, "swiglu_alpha": 1.1, "attention_bias": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_the_rarer_options(device, tmp_path, name, changes):
    engine = Checked(save_variant(name, tmp_path, **changes), device)
    if "swiglu_limit" in changes:  # Older transformers do not read these.
        for layer in engine.oracle.model.layers:
            layer.mlp.experts.limit, layer.mlp.experts.alpha = 2.5, 1.1
    engine.generate(random_prompts(1, 20))
