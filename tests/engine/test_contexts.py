"""Contexts and the prefix cache, against transformers in float32, with NaN in what was never written."""

import asyncio
import gc
import threading
import weakref

import pytest
import torch
from support.models import (
    assert_replayed,
    device_step,
    greedy,
    holds_nothing,
    oracle,
    oracle_logits,
    poison,
    random_prompts,
    tokens_of,
)

from graphsafe import LLM, EngineError, InputError
from graphsafe.cache.state import StateStore, Variants
from graphsafe.engine.runner import Runner
from graphsafe.engine.transfers import Transfers

FAMILIES = ["llama", "mistral", "opt", "qwen3-moe", "gpt-oss", "falcon-h1", "granite-moe", "mamba2"]


def engine(folder, device="cpu", **options):
    options = {"kv_cache_tokens": 4096, "max_num_seqs": 32, **options}
    return poison(LLM(folder, device=device, dtype="float32", **options))


def sampled(max_tokens=6, **options):
    return greedy(max_tokens, **{"temperature": 1, "seed": 3, "logprobs": 0, **options})


def error_of(model, branch):
    """Of its logprobs, against one pass over its tokens with no cache."""
    prompt = branch.context.token_ids[: -len(branch.token_ids)]
    expected = oracle_logits(model, prompt, branch.token_ids).log_softmax(1)
    rated = zip(branch.logprobs, branch.token_ids, expected, strict=True)
    errors = [entry[token].logprob - float(row[token]) for entry, token, row in rated]
    return torch.tensor(errors).abs().nan_to_num(99).max().item()


async def together(calls):
    return [branch for branches in await asyncio.gather(*calls) for branch in branches]


async def grow_a_tree(root):
    children = await root.generate(sampled(n=3, max_tokens=19))
    calls = [it.context.generate(sampled(n=2)) for it in children]
    calls += [it.context.extend([9, 8, 7]).generate(sampled()) for it in children]
    return children + await together([*calls, root.generate(sampled(seed=4))])


@pytest.mark.parametrize("length", [1, 32, 33, 41])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_branch_equals_a_fresh_run(device, tiny, name, length):
    llm, model = engine(tiny(name), device), oracle(tiny(name), device)
    branches = asyncio.run(grow_a_tree(llm.context(random_prompts(length)[0])))
    assert max(error_of(model, branch) for branch in branches) < 5e-4
    assert llm.stats().prefill_tokens < length + 45
    assert holds_nothing(llm)
    assert_replayed(llm)


@pytest.mark.parametrize(("name", "copy"), [("llama", "copy_pages"), ("mamba2", "copy_slot")])
def test_without_its_copy_a_branch_is_wrong(tiny, monkeypatch, name, copy):
    monkeypatch.setattr(StateStore, copy, lambda *_: None)
    llm = engine(tiny(name))
    for state in device_step(llm).state.values():
        state.zero_()
    branches = asyncio.run(llm.context(random_prompts(41)[0]).generate(sampled(n=2)))
    assert error_of(oracle(tiny(name)), branches[1]) > 0.05


WAYS_TO_BRANCH = {
    "n": lambda llm, stem: together([llm.context(stem).generate(sampled(n=16))]),
    "tasks": lambda llm, stem: together(llm.context(stem).generate(sampled(seed=it)) for it in range(16)),
    "extended": lambda llm, stem: together(
        llm.context(stem).extend([it] * 20).generate(sampled()) for it in range(3, 19)
    ),
    "unrelated contexts": lambda llm, stem: together(
        llm.context(stem + [it] * 20).generate(sampled()) for it in range(3, 19)
    ),
}


@pytest.mark.parametrize(("slots", "step_tokens"), [(32, 2048), (3, 300), (1, 2048)])
@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_sixteen_branches_compute_their_context_once(device, long_talker, name, slots, step_tokens):
    llm = engine(long_talker(name), device, max_num_seqs=slots, max_num_batched_tokens=step_tokens)
    for seed, (way, start) in enumerate(WAYS_TO_BRANCH.items()):
        before = llm.stats().prefill_tokens
        branches = asyncio.run(start(llm, random_prompts(2000, seed=seed)[0]))
        own = sum(len(it.context) - 2000 - len(it.token_ids) for it in branches)
        assert 2000 <= llm.stats().prefill_tokens - before - own <= 2016, way
        assert len({tuple(it.token_ids) for it in branches}) == 16
    assert error_of(oracle(long_talker(name), device), branches[-1]) < 2e-3
    assert holds_nothing(llm)
    assert_replayed(llm)


@pytest.mark.parametrize("name", ["llama", "granite-moe"])
def test_plain_requests_reuse_prefixes_unless_that_is_off(tiny, name):
    def run(llm):
        (prompt,) = random_prompts(70)
        first, again = (llm.generate(prompt, greedy(20))[0] for _ in range(2))
        (next_turn,) = llm.generate([*prompt, *first.outputs[0].token_ids, 5, 6], greedy())
        llm.reset_prefix_cache()
        results = [first, again, next_turn, *llm.generate(prompt, greedy())]
        return tokens_of(results), [it.num_cached_tokens for it in results]

    (on, reused), (off, none) = run(engine(tiny(name))), run(engine(tiny(name), enable_prefix_caching=False))
    assert (on, reused, none) == (off, [0, 69, 89, 0], [0] * 4)


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize("name", ["long-rope", "dynamic-rope"])
def test_keys_that_depend_on_the_prompts_length_are_not_shared_across_it(tiny, monkeypatch, name, guarded):
    if not guarded:
        monkeypatch.setattr(Variants, "of", lambda *_: 0)
    llm, (prompt,) = engine(tiny(name)), random_prompts(60)
    llm.generate(prompt[:22], greedy(1))
    (branch,) = asyncio.run(llm.context(prompt).generate(sampled(1)))
    assert (error_of(oracle(tiny(name)), branch) < 5e-4) == guarded


@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_a_seeded_branch_is_the_same_completion_of_a_plain_request(tiny, name):
    (prompt,), params = random_prompts(40), sampled(12, n=5)
    (fresh,) = engine(tiny(name), enable_prefix_caching=False).generate(prompt, params)
    context = engine(tiny(name)).context(prompt)
    branches = asyncio.run(context.generate(params))
    assert [it.token_ids for it in branches] == [it.token_ids for it in fresh.outputs]
    assert [it.context for it in branches] == [context.extend(it.token_ids) for it in branches]
    unseeded = asyncio.run(together(context.generate(sampled(12, seed=None)) for _ in range(5)))
    assert len({tuple(it.token_ids) for it in branches + unseeded}) == 10


@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_scores_and_top_tokens(device, tiny, name):
    llm, model = engine(tiny(name), device), oracle(tiny(name), device)
    prompt, *continuations = random_prompts(50, 1, 3, 40, 0)
    context = llm.context(prompt)
    expected = [
        oracle_logits(model, prompt, it).log_softmax(1)[range(len(it)), it].sum().item()
        for it in continuations
    ]
    assert asyncio.run(context.score(continuations)) == pytest.approx(expected, abs=2e-3)
    logprobs, tokens = oracle_logits(model, prompt, [0])[0].log_softmax(0).sort(descending=True)
    for k in (1, 20, 40):
        found = asyncio.run(context.top_tokens(k))
        assert [it.token_id for it in found] == tokens[:k].tolist()
        assert [it.logprob for it in found] == pytest.approx(logprobs[:k].tolist(), abs=5e-4)
    assert len(asyncio.run(context.top_tokens(1000))) == len(tokens)
    assert llm.stats().prefill_tokens <= 50 + 44 + 8
    assert asyncio.run(context.score([])) == []


def test_prompt_logprobs_are_whole_even_if_the_prompt_is_cached(tiny):
    llm, (prompt,) = engine(tiny()), random_prompts(50)
    first, second = (llm.generate(prompt, greedy(2, prompt_logprobs=1, n=2))[0] for _ in range(2))
    assert first.prompt_logprobs == second.prompt_logprobs
    assert [it is None for it in second.prompt_logprobs] == [True] + [False] * 49


@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_cancelling_a_task_frees_what_it_held_and_spares_the_others(device, long_talker, name):
    llm = engine(long_talker(name), device, max_num_seqs=4)
    context = llm.context(random_prompts(100)[0])
    (expected,) = asyncio.run(context.generate(sampled(30)))
    llm.reset_prefix_cache()

    async def main(steps):
        doomed = asyncio.create_task(context.generate(sampled(3000, n=3)))
        bystander = asyncio.create_task(context.generate(sampled(30)))
        await asyncio.sleep(0)
        target = llm.stats().steps + steps
        while llm.stats().steps < target:
            await asyncio.sleep(0)
        doomed.cancel()
        assert (await bystander)[0].token_ids == expected.token_ids
        assert doomed.cancelled()

    for steps in (0, 1, 10):
        asyncio.run(main(steps))
        assert holds_nothing(llm)
    assert llm.stats().generated_tokens < 3000


@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_the_event_loop_goes_on_while_the_device_works(tiny, monkeypatch, name):
    """With no thread, as on a GPU. A task is cancelled between a launch and the reading of the last step."""

    class SlowDevice:
        polls = 0

        def query(self):
            self.polls += 1
            return self.polls > 3

        def synchronize(self):
            assert self.polls > 3, "this would have blocked the event loop"

    llm = engine(tiny(name))
    llm._driver.thread, loop, root = None, llm._driver.loop, llm.context(random_prompts(41)[0])
    monkeypatch.setattr(Transfers, "mark", lambda _: SlowDevice())

    async def main():
        doomed = asyncio.create_task(root.generate(sampled(100)))
        while llm.stats().steps < 9 or not loop._due:
            await asyncio.sleep(0)
        doomed.cancel()
        await asyncio.sleep(0)
        assert holds_nothing(llm)
        assert loop._due
        return await grow_a_tree(root)

    assert max(error_of(oracle(tiny(name)), branch) for branch in asyncio.run(main())) < 5e-4
    assert holds_nothing(llm)


def test_plain_calls_and_event_loops_share_one_engine(device, tiny):
    llm, prompts = engine(tiny(), device), random_prompts(20, 30, 40)
    expected, found = tokens_of(llm.generate(prompts, greedy(40))), {}

    def ask(index):
        found[index] = asyncio.run(llm.context(prompts[index]).generate(greedy(40)))[0].token_ids

    threads = [threading.Thread(target=ask, args=(index,)) for index in (0, 1)]
    [thread.start() for thread in threads]
    found[2] = tokens_of(llm.generate(prompts[2], greedy(40)))[0]
    [thread.join() for thread in threads]
    assert [found[index] for index in range(3)] == expected


def test_a_failed_step_and_closing_reach_whoever_waits(tiny, monkeypatch):
    llm = engine(tiny())
    context, weights = (
        llm.context([5]),
        weakref.ref(device_step(llm).model.vocabulary.table.untyped_storage()),
    )

    async def close_meanwhile():
        task = asyncio.create_task(context.generate(greedy(200, n=64)))
        await asyncio.sleep(0.01)
        llm.close()
        await task

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "launch", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="division"):
            asyncio.run(context.generate(greedy()))
    assert len(asyncio.run(context.generate(greedy(3)))[0].token_ids) == 3
    for call in (close_meanwhile, context.generate):
        with pytest.raises(InputError, match="closed"):
            asyncio.run(call())
    gc.collect()
    assert weights() is None


def test_text_and_turns(talker):
    llm = engine(talker)
    plain = llm.context("the")
    assert (plain.extend(" é").text, plain.ask("Why?").text) == ("<s>the é", "<s>the\n\nWhy?\n")
    assert plain.text == "<s>the"
    turns = [
        {"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))
    ]
    answered = llm.context(turns[:1]).extend("b")
    assert answered.ask("c") == answered.extend([2]).ask("c") == plain.new(turns)


def test_text_gets_no_space_from_being_tokenized_apart(tmp_path):
    from support.models import save_variant
    from support.tokenizers import sentencepiece_tokenizer

    sentencepiece_tokenizer().save_pretrained(save_variant("llama", tmp_path, vocab_size=272))
    context = engine(tmp_path).context("a cat")
    assert [context.extend(it).text.removeprefix("<s> ") for it in ("ch", " too")] == ["a catch", "a cat too"]
    assert context.decode(context.extend(" too").token_ids[len(context) :]) == " too"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it: it.new(""), "empty"),
        (lambda it: it.extend([263]), "out of range"),
        (lambda it: it.extend(None), "text or a list"),
        (lambda it: it.extend("x" * 10**7), "too long"),
        (lambda it: it.extend([5] * it.room).generate(), "too long"),
        (lambda it: it.generate({"n": 2}), "SamplingParams"),
        (lambda it: it.generate(greedy(200)), "never fit"),
        (lambda it: it.score("yes"), "list of continuations"),
        (lambda it: it.top_tokens(0), "k must"),
    ],
)
def test_bad_uses_are_refused(talker, call, message):
    llm = engine(talker, kv_cache_tokens=64)
    with pytest.raises(InputError, match=message):
        asyncio.run(call(llm.context("a")))
    assert llm.stats().steps == 0
