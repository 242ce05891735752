"""The engine against transformers."""

import pytest
import torch
from support.models import (
    SMOLLM2,
    VARIANTS,
    device_step,
    greedy,
    oracle,
    oracle_generate,
    poison,
    random_prompts,
    tokens_of,
)

from graphsafe import LLM
from graphsafe.kernels.attention import attend
from graphsafe.runtime import section


def check_alone_batched_and_preempted(model, device, prompts, new_tokens, small_cache):
    theirs = oracle(model, device)
    expected = [oracle_generate(theirs, prompt, new_tokens) for prompt in prompts]
    params = greedy(new_tokens, logprobs=0)

    def check(results):
        assert tokens_of(results) == [tokens for tokens, _ in expected]
        for result, (tokens, logprobs) in zip(results, expected, strict=True):
            found = [
                entry[token].logprob for entry, token in zip(result.outputs[0].logprobs, tokens, strict=True)
            ]
            assert found == pytest.approx(logprobs, abs=2e-3)

    roomy = poison(LLM(model, device=device, dtype="float32", kv_cache_tokens=1024, max_num_seqs=8))
    check([roomy.generate(prompt, params)[0] for prompt in prompts])
    check(roomy.generate(prompts, params))
    tight = poison(
        LLM(model, device=device, dtype="float32", kv_cache_tokens=small_cache, max_num_batched_tokens=16)
    )
    check(tight.generate(prompts, params))
    assert (roomy.stats().preemptions, tight.stats().preemptions > 0) == (0, True)
    for stats in (roomy.stats(), tight.stats()):
        assert stats.replayed_steps >= stats.steps * (1 if device == "cuda" else 0.8)
        assert (stats.graphs.fallbacks, stats.free_pages) == ((), stats.total_pages)


@pytest.mark.parametrize("name", VARIANTS)
def test_greedy_tokens_of_every_family(device, tiny, name):
    check_alone_batched_and_preempted(tiny(name), device, random_prompts(1, 16, 2, 45, 23), 24, 96)


@pytest.mark.hub
def test_greedy_tokens_of_the_real_smollm2(device):
    tokenizer = LLM(SMOLLM2, device="cpu", load_format="dummy").get_tokenizer()
    questions = ("Why is the sky blue?", "Name three rivers.", "Écris un haïku.")
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    check_alone_batched_and_preempted(SMOLLM2, device, prompts, 20, 96)


@pytest.mark.gpu
def test_greedy_tokens_of_the_real_weight_cut(cut):
    check_alone_batched_and_preempted(cut, "cuda", random_prompts(1, 16, 2, 45, 23, vocabulary=8192), 24, 96)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_graph_mode_gives_the_same_bits(device, tiny, dtype):
    def run(graphs):
        llm = LLM(
            tiny("qwen3"),
            device=device,
            dtype=dtype,
            graphs=graphs,
            kv_cache_tokens=256,
            max_num_batched_tokens=32,
        )
        params = [
            greedy(30, temperature=index / 2, top_p=0.9, seed=index, logprobs=5, prompt_logprobs=1)
            for index in range(5)
        ]
        results = [llm.generate(random_prompts(70, 1, 33, 90, 8), params) for _ in range(2)]
        return results, device_step(llm).logits[:1].clone(), llm.stats()

    (full, full_logits, full_stats), (off, off_logits, off_stats) = run("full"), run("off")
    assert full == off
    assert torch.equal(full_logits, off_logits)
    assert (off_stats.graphs.calls, off_stats.steps) == (0, full_stats.steps)
    assert full_stats.replayed_steps > 0.9 * full_stats.steps
    piecewise, piecewise_logits, piecewise_stats = run("piecewise")
    assert piecewise == off
    assert torch.equal(piecewise_logits, off_logits)
    assert (piecewise_stats.replayed_steps, piecewise_stats.graphs.fallbacks) == (
        full_stats.replayed_steps,
        (),
    )


@pytest.mark.parametrize(("graphs", "runs"), [("full", 0), ("piecewise", 2)])
def test_piecewise_graphs_run_attention_as_python(device, tiny, monkeypatch, graphs, runs):
    llm, calls, real = LLM(tiny(), device=device, graphs=graphs), [], section._invoke
    llm.generate(random_prompts(5), greedy(4))
    llm.generate(random_prompts(5), greedy(4))
    monkeypatch.setattr(section, "_invoke", lambda *parts: calls.append(parts[0]) or real(*parts))
    llm.generate(random_prompts(5), greedy(4))
    assert calls == [attend] * runs * 4


def test_prefill_mixed_and_decode_steps_all_replay(device, tiny):
    llm = LLM(tiny(), device=device, max_num_batched_tokens=32, enable_prefix_caching=False)
    prompts = random_prompts(5, 100, 1)
    llm.generate(prompts, greedy())
    before = llm.stats()
    llm.generate(prompts, greedy(temperature=1.0, top_k=3, presence_penalty=1, logit_bias={4: 2}))
    after = llm.stats()
    assert after.steps - before.steps == after.replayed_steps - before.replayed_steps
    assert after.decode_steps - before.decode_steps == after.steps - before.steps - 4
    assert after.prefill_tokens == 2 * 106


@pytest.mark.gpu
def test_a_cache_past_two_to_the_31_elements(tiny):
    prompts = random_prompts(40, 7)
    expected = LLM(tiny(), device="cuda", dtype="bfloat16").generate(prompts, greedy(logprobs=2))
    llm = LLM(tiny(), device="cuda", dtype="bfloat16", kv_cache_tokens=2**26 + 4096)
    pages = llm._driver.loop._scheduler.cache.pages
    pages._untouched = iter(range(pages.capacity - 100, pages.capacity))
    assert next(iter(device_step(llm).state.values()))[0, : pages.capacity - 100].numel() > 2**31
    assert llm.generate(prompts, greedy(logprobs=2)) == expected
