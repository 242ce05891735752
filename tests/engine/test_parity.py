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
    random_model,
    random_prompts,
    real_weight_cut,
    tokens_of,
)
from transformers import AutoConfig

from graphsafe import LLM
from graphsafe.bench.shapes import SHAPES
from graphsafe.kernels.attention import attend
from graphsafe.runtime import section


def check_alone_batched_and_preempted(model, device, prompts, new_tokens, small_cache):
    expected = [oracle_generate(oracle(model, device), prompt, new_tokens) for prompt in prompts]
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


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    return real_weight_cut(tmp_path_factory.mktemp("cut"))


@pytest.mark.gpu
def test_greedy_tokens_of_the_real_weight_cut(cut):
    check_alone_batched_and_preempted(cut, "cuda", random_prompts(1, 16, 2, 45, 23, vocabulary=8192), 24, 96)


def check_bfloat16_error(folder):
    """On each path: prefill and decode, of one row and of several, short and past one split."""
    exact, theirs = oracle(folder, "cuda"), oracle(folder, "cuda", torch.bfloat16)
    llm = LLM(folder, device="cuda", dtype="bfloat16", kv_cache_tokens=8192)
    longest = min(700, llm.max_model_len - 16)
    for rows in (1, 6):
        for new_tokens in (1, 8):
            lengths = [3, 20, 64, 128, 150, longest] * (2 if rows == 1 else 1)
            prompts = random_prompts(*lengths, vocabulary=exact.config.vocab_size)
            ours, sequences = [], []
            for first in range(0, len(prompts), rows):
                results = llm.generate(prompts[first : first + rows], greedy(new_tokens))
                ours.append(device_step(llm).logits[:rows].clone())
                sequences += [it.prompt_token_ids + it.outputs[0].token_ids[:-1] for it in results]
            truth, peer = (
                torch.cat(
                    [model(torch.tensor([ids], device="cuda")).logits[:, -1] for ids in sequences]
                ).float()
                for model in (exact, theirs)
            )
            our_error, their_error = ((it - truth).norm() / truth.norm() for it in (torch.cat(ours), peer))
            print(f"{rows} rows, {new_tokens} tokens: {our_error:.4f} against {their_error:.4f}")
            assert our_error <= 1.5 * their_error
    assert llm.stats().replayed_steps == llm.stats().steps


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "opt"])
def test_bfloat16_error_of_every_family(tiny, name):
    check_bfloat16_error(tiny(name))


@pytest.mark.gpu
def test_bfloat16_error_of_the_real_weight_cut(cut):
    check_bfloat16_error(cut)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_bfloat16_error_at_the_benchmarks_widths(tmp_path, shape):
    config = AutoConfig.for_model(**{**SHAPES[shape], "num_hidden_layers": 2, "vocab_size": 4096})
    random_model(config).to(torch.bfloat16).save_pretrained(tmp_path)
    check_bfloat16_error(tmp_path)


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
    llm = LLM(tiny(), device=device, max_num_batched_tokens=32)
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
    pages = llm._loop._scheduler.pages
    pages._free = pages._free[:100]  # The highest ones.
    assert device_step(llm).state[0][0, : min(pages._free)].numel() > 2**31
    assert llm.generate(prompts, greedy(logprobs=2)) == expected
