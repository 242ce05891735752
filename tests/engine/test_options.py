"""Sampling options, logprobs and stopping, through `LLM.generate`."""

import shutil
from collections import Counter

import pytest
import torch
from support.models import edit_json, greedy, oracle, oracle_generate, poison, random_prompts, tokens_of

from graphsafe import LLM, SamplingParams


@pytest.fixture
def llm(tiny, device):
    return poison(LLM(tiny(), device=device, kv_cache_tokens=1024))


@pytest.fixture
def tight(tiny, device):
    return poison(LLM(tiny(), device=device, kv_cache_tokens=80, max_num_batched_tokens=16))


def test_a_seeded_request_does_not_feel_its_neighbours_chunks_or_preemption(llm, tight):
    prompts = random_prompts(20, 9, 30, 14)
    options = [
        {},
        {"top_p": 0.8, "frequency_penalty": 1.0},
        {"top_k": 20, "repetition_penalty": 1.5},
        {"min_p": 0.05},
    ]
    params = [greedy(30, temperature=1.2, seed=seed, **extra) for seed, extra in enumerate(options)]
    alone = [tokens_of(llm.generate(*pair))[0] for pair in zip(prompts, params, strict=True)]
    assert tokens_of(llm.generate(prompts[::-1], params[::-1])) == alone[::-1]
    assert tokens_of(tight.generate(prompts, params)) == alone
    assert tight.stats().preemptions
    assert tokens_of(llm.generate(prompts[0], greedy(30, temperature=1.2, seed=99))) != alone[:1]


def test_n_completions_differ_and_repeat_only_with_a_seed(llm):
    def draw(seed):
        (result,) = llm.generate([5, 6], greedy(n=4, temperature=1.5, seed=seed))
        assert [output.index for output in result.outputs] == [0, 1, 2, 3]
        return {tuple(output.token_ids) for output in result.outputs}

    assert draw(0) == draw(0)
    assert len(draw(0) | draw(1) | draw(None) | draw(None)) == 16


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-9}])
def test_the_narrowest_filters_are_greedy(llm, options):
    found = llm.generate([5, 6], greedy(**{"temperature": 2.0, **options}))
    assert tokens_of(found) == tokens_of(llm.generate([5, 6], greedy()))


def test_repetition_penalty_and_bias_match_transformers(llm, tiny):
    (prompt,) = random_prompts(60)
    plain, _ = oracle_generate(oracle(tiny()), prompt, 30)
    penalized, _ = oracle_generate(oracle(tiny()), prompt, 30, repetition_penalty=1.8)
    bias = {plain[0]: -100.0, 77: 3.0}
    biased, _ = oracle_generate(oracle(tiny()), prompt, 30, sequence_bias=[[[it], bias[it]] for it in bias])
    params = [greedy(30, repetition_penalty=1.8), greedy(30, logit_bias=bias), greedy(30)]
    assert tokens_of(llm.generate([prompt] * 3, params)) == [penalized, biased, plain]
    assert penalized != plain != biased


def test_frequency_and_presence_count_only_generated_tokens(llm, tiny):
    model, (prompt,), expected = oracle(tiny()), random_prompts(60), []
    for _ in range(40):
        logits = model(torch.tensor([prompt + expected])).logits[0, -1]
        for token, count in Counter(expected).items():
            logits[token] -= 0.6 * count - 1.9
        expected.append(int(logits.argmax()))
    assert tokens_of(llm.generate(prompt, greedy(40, frequency_penalty=0.6, presence_penalty=-1.9))) == [
        expected
    ]
    assert 1 < len(set(expected)) < 40


@pytest.mark.parametrize("engine", ["llm", "tight"])
def test_logprobs_of_prompt_and_output_match_transformers(request, device, tiny, engine):
    llm, model = request.getfixturevalue(engine), oracle(tiny())
    prompts = random_prompts(14, 49, 1, 17)
    results = llm.generate(prompts, greedy(20, temperature=1.5, seed=1, logprobs=3, prompt_logprobs=3))
    for result in results:
        output = result.outputs[0]
        ids = result.prompt_token_ids + output.token_ids
        expected = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(1)
        assert result.prompt_logprobs[0] is None
        for token, entry, scores in zip(
            ids[1:], result.prompt_logprobs[1:] + output.logprobs, expected, strict=True
        ):
            assert set(entry) == {token, *scores.topk(3).indices.tolist()}
            for rated, logprob in entry.items():
                assert logprob.logprob == pytest.approx(scores[rated].item(), abs=1e-3)
                assert (
                    (scores > scores[rated] + 1e-4).sum()
                    < logprob.rank
                    <= (scores > scores[rated] - 1e-4).sum()
                )
        own = expected[-20:].gather(1, torch.tensor(output.token_ids)[:, None])
        assert output.cumulative_logprob == pytest.approx(own.sum().item(), abs=1e-2)
    assert bool(llm.stats().preemptions) == (engine == "tight")


def test_stop_tokens_end_tokens_and_lengths(tiny, tmp_path, device):
    (tokens,) = tokens_of(LLM(tiny(), device=device).generate([5, 6], greedy(12, presence_penalty=2)))
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[2, tokens[7]])
    llm = LLM(folder, device=device, max_model_len=13)

    def ending(**options):
        output = llm.generate([5, 6], greedy(**{"presence_penalty": 2, **options}))[0].outputs[0]
        assert output.token_ids == tokens[: len(output.token_ids)]
        return len(output.token_ids), output.finish_reason, output.stop_reason

    assert ending(ignore_eos=False) == (8, "stop", None)
    assert ending(ignore_eos=False, max_tokens=8) == (8, "stop", None)
    assert ending(stop_token_ids=[tokens[2]]) == (3, "stop", tokens[2])
    assert ending(max_tokens=1) == (1, "length", None)
    assert ending(max_tokens=None) == ending(max_tokens=500) == (11, "length", None)
    assert llm.stats().free_pages == llm.stats().total_pages


def test_unset_options_take_the_checkpoints_defaults(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    defaults = {"temperature": 0.6, "top_k": 4, "repetition_penalty": 1.3}
    edit_json(
        folder / "generation_config.json", do_sample=True, max_new_tokens=5, eos_token_id=..., **defaults
    )
    plain, configured = LLM(tiny(), device="cpu"), LLM(folder, device="cpu")

    def draw(llm, **options):
        return tokens_of(llm.generate([5, 6], SamplingParams(seed=3, **options)))

    assert draw(configured) == draw(plain, **defaults) != draw(plain)
    assert draw(configured, temperature=1, top_k=-1, repetition_penalty=1) == draw(plain)
    edit_json(folder / "config.json", eos_token_id=None)  # Without a seed, it could be drawn.
    assert len(tokens_of(LLM(folder, device="cpu").generate([5, 6]))[0]) == 5
