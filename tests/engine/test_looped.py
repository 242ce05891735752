"""Ouro and Huginn, against an oracle that is written from their formulas."""

import asyncio
import functools
from dataclasses import replace

import pytest
import torch
from support.looped import THRESHOLDS, Oracle, save_looped
from support.models import (
    assert_replayed,
    device_step,
    greedy,
    holds_nothing,
    poison,
    random_prompts,
    tokens_of,
)

from graphsafe import LLM, InputError, SamplingParams
from graphsafe.engine.loop_state import LoopState
from graphsafe.engine.plans import Sequence
from graphsafe.programs import beam_search

both = pytest.mark.parametrize("name", ["ouro", "huginn"])


def load(folder, device="cpu", **options):
    return poison(LLM(folder, **{"device": device, "dtype": "float32", "kv_cache_tokens": 1024, **options}))


@functools.cache
def _expected(folder, shared, prompt, new_tokens, options):
    return Oracle(folder, shared=shared).generate(prompt, new_tokens, **dict(options))


def expected(folder, prompt, new_tokens, shared=False, **options):
    return _expected(folder, shared, tuple(prompt), new_tokens, tuple(options.items()))


def found(output):
    return output.token_ids, output.exit_depths


def mixed_requests(name):
    exits = {"exit_threshold": THRESHOLDS[name]}
    options = [
        exits,
        {},
        {**exits, "min_loops": 3},
        {"max_loops": 2},
        {**exits, "max_loops": 3, "seed": 5},
        exits,
    ]
    return random_prompts(1, 37, 7, 16, 20, 30), options


def matches(llm, folder, prompts, options, new_tokens=12, shared=False):
    results = llm.generate(prompts, [greedy(new_tokens, **it) for it in options])
    return [found(it.outputs[0]) for it in results] == [
        expected(folder, prompt, new_tokens, shared, **own)
        for prompt, own in zip(prompts, options, strict=True)
    ]


@both
@pytest.mark.parametrize("graphs", ["full", "piecewise", "off"])
@pytest.mark.parametrize("cache", ["per_depth", "shared"])
def test_tokens_and_depths_alone_batched_and_preempted(device, tiny, name, graphs, cache):
    folder, shared, (prompts, options) = tiny(name), cache == "shared", mixed_requests(name)
    llm = load(
        folder, device, graphs=graphs, loop_cache=cache, kv_cache_tokens=128, max_num_batched_tokens=16
    )
    assert matches(llm, folder, prompts[:1], options[:1], shared=shared)
    assert matches(llm, folder, prompts, options, shared=shared)
    assert len({*expected(folder, prompts[-1], 12, shared, **options[-1])[1]}) > 2
    assert llm.stats().preemptions
    assert sum(llm.stats().steps_by_kind["mixed"])
    assert holds_nothing(llm)
    if graphs != "off":
        assert_replayed(llm)


@both
def test_a_preempted_sequence_needs_its_recorded_exits(tiny, monkeypatch, name):
    def run():
        llm = load(tiny(name), kv_cache_tokens=96)
        options = [{"exit_threshold": THRESHOLDS[name] * 1.1}] * 3
        return matches(llm, tiny(name), random_prompts(9, 10, 11), options, 36), llm.stats().preemptions > 0

    assert run() == (True, True)
    real = LoopState.admit
    monkeypatch.setattr(
        LoopState, "admit", lambda self, slot, it, to: real(self, slot, replace(it, exits=[]), to)
    )
    assert run() == (False, True)


@both
@pytest.mark.parametrize("graphs", ["full", "piecewise", "off"])
def test_forks_are_what_their_tokens_give_as_a_prompt(device, tiny, name, graphs):
    llm, (prompt,) = load(tiny(name), device, graphs=graphs), random_prompts(40)
    options = {"exit_threshold": THRESHOLDS[name]}

    async def fork():
        (first,) = await llm.context(prompt).generate(greedy(12, **options))
        contexts = [first.context, first.context.extend([5]), first.context.extend([9, 4])]
        return (
            first,
            contexts,
            await asyncio.gather(*(it.generate(greedy(6, n=2, **options)) for it in contexts)),
        )

    first, contexts, forks = asyncio.run(fork())
    assert found(first) == expected(tiny(name), prompt, 12, **options)
    for context, branches in zip(contexts, forks, strict=True):
        assert [*map(found, branches)] == [expected(tiny(name), context.token_ids, 6, **options)] * 2
    assert llm.stats().prefill_tokens < 3 * len(prompt)
    assert holds_nothing(llm)
    if graphs != "off":
        assert_replayed(llm)


def test_tokens_that_exited_early_must_stay_out_of_the_prefix_cache(tiny, monkeypatch):
    def second_turn():
        llm, (prompt,) = load(tiny("ouro")), random_prompts(20)
        prompt += tokens_of(llm.generate(prompt, greedy(30, exit_threshold=0.4)))[0]
        return matches(llm, tiny("ouro"), [prompt], [{}])

    assert second_turn()
    monkeypatch.setattr(Sequence, "shareable", property(lambda self: len(self.token_ids)))
    assert not second_turn()


@both
def test_prompts_share_a_prefix_only_at_one_depth_and_random_start(tiny, name):
    llm, (prompt,) = load(tiny(name)), random_prompts(40)
    cached = []
    for options in ({"max_loops": 2}, {}, {"seed": 3}, {"seed": 3, "exit_threshold": THRESHOLDS[name]}):
        (result,) = llm.generate(prompt, greedy(6, **options))
        assert found(result.outputs[0]) == expected(tiny(name), prompt, 6, **options)
        cached.append(result.num_cached_tokens)
    assert cached == [0, 0, 39 if name == "ouro" else 0, 39]


def test_the_random_start_follows_the_seed(device, tiny):
    llm, prompts = load(tiny("huginn"), device), random_prompts(9) * 4
    one, same, other, _ = tokens_of(
        llm.generate(prompts, [greedy(seed=it, max_loops=1) for it in (1, 1, -2, 2**64 - 1)])
    )
    assert one == same != other
    assert other == expected(tiny("huginn"), prompts[0], 12, seed=-2, max_loops=1)[0]


def test_seeds_that_never_return_leave_nothing_in_the_prefix_cache(tiny):
    llm = load(tiny("huginn"), kv_cache_tokens=64)
    llm.generate(random_prompts(20) * 40, [greedy(1, seed=it, max_loops=1) for it in range(40)])
    assert len(llm._driver.loop._scheduler.cache._roots) < 20


@pytest.mark.parametrize(("name", "wasted"), [("ouro", 0), ("huginn", 2)])
def test_an_exit_saves_steps_without_the_host_waiting_for_it(device, tiny, name, wasted):
    """Huginn's coda is dear, so it is launched only once the host knows: after one masked loop."""
    llm, (prompt,) = load(tiny(name), device), random_prompts(9)
    (result,) = llm.generate(prompt, greedy(30, exit_threshold=0.6))
    loops = sum(result.outputs[0].exit_depths)
    assert loops <= llm.stats().steps <= loops + 30 * wasted + 1
    assert loops < 0.7 * 30 * result.outputs[0].exit_depths[0]


def test_a_batch_takes_as_many_steps_as_its_deepest_sequence(tiny):
    llm = load(tiny("ouro"))
    results = llm.generate(random_prompts(*[5] * 8), greedy(30, exit_threshold=0.6))
    depths = torch.tensor([it.outputs[0].exit_depths for it in results])
    assert llm.stats().steps <= depths.sum(1).max() + 4 < depths.max(0).values.sum()


def test_decoding_goes_on_in_every_step_of_a_long_prompt(tiny):
    llm, (short, long) = load(tiny("ouro"), max_num_batched_tokens=16), random_prompts(3, 150)
    stream = llm.stream(short, greedy(60))
    next(stream)
    before = llm.stats()
    assert matches(llm, tiny("ouro"), [long], [{}], 1)
    after = llm.stats()
    assert sum(after.steps_by_kind["mixed"]) == 40
    assert after.generated_tokens - before.generated_tokens >= 10


@both
def test_logprobs_and_logits_processors(device, tiny, name):
    llm, oracle = load(tiny(name), device, max_num_batched_tokens=16), Oracle(tiny(name))
    params = greedy(8, exit_threshold=THRESHOLDS[name], logprobs=1, prompt_logprobs=0)
    prompts = random_prompts(21, 4)
    results = llm.generate(prompts, [params, replace(params, logits_processors=[lambda _, logits: logits])])
    for prompt, result in zip(prompts, results, strict=True):
        tokens, depths = found(result.outputs[0])
        assert (tokens, depths) == expected(tiny(name), prompt, 8, exit_threshold=THRESHOLDS[name])
        every = prompt[1:] + tokens
        truth = oracle.logits(prompt[:1], every, [oracle.loops] * (len(prompt) - 1) + depths).log_softmax(1)
        ours = [
            it[token].logprob
            for it, token in zip(result.prompt_logprobs[1:] + result.outputs[0].logprobs, every, strict=True)
        ]
        assert ours == pytest.approx(truth[range(len(every)), every].tolist(), abs=1e-3)


def test_a_saturated_gate_does_not_end_a_token_at_a_threshold_of_one(tiny):
    llm = load(tiny("ouro"))
    llm._driver.loop.runner.step.model.gate.bias.fill_(100)
    depths = [
        llm.generate([5], greedy(3, exit_threshold=it))[0].outputs[0].exit_depths for it in (None, 1, 0.999)
    ]
    assert depths == [[4, 4, 4], [4, 4, 4], [4, 1, 1]]


def test_the_config_sets_the_default_threshold_and_loops_overrides_its_depth(tmp_path):
    folder, (prompt,) = save_looped("ouro", tmp_path, early_exit_threshold=0.9), random_prompts(5)
    deltas = list(load(folder, loops=6).stream(prompt, greedy(12)))
    streamed = [it.token_ids[0] for it in deltas], [it.exit_depths[0] for it in deltas]
    assert streamed == expected(folder, prompt, 12, exit_threshold=0.9, max_loops=6)


@both
def test_a_shared_plane_saves_memory_and_changes_outputs(tiny, name):
    def run(cache):
        llm = load(tiny(name), loop_cache=cache)
        size = sum(it.nbytes for it in llm._driver.loop.runner.step.state.values())
        return size, tokens_of(llm.generate(random_prompts(9), greedy()))

    (whole, exact), (less, other) = run("per_depth"), run("shared")
    assert less < 0.6 * whole
    assert exact != other


@pytest.mark.gpu
def test_planes_past_two_to_the_31_elements(tiny):
    def run(tokens):
        drafts = {"method": "self", "num_speculative_tokens": 2, "step_cost": 1}
        with LLM(tiny("huginn"), loops=64, kv_cache_tokens=tokens, speculative_config=drafts) as llm:
            largest = max(it.numel() for it in device_step(llm).state.values())
            params = [greedy(6, logprobs=2), greedy(6, logprobs=2, exit_threshold=1e-9)]
            return largest, llm.generate(random_prompts(40, 7), params)

    (_, expected), (elements, results) = run(1024), run(2**19)
    assert elements > 2**32  # Keys, and as many values.
    assert results == expected


def test_scores_are_at_full_depth_so_beam_search_refuses_others(tiny):
    context = load(tiny("ouro")).context([5, 6])
    assert asyncio.run(context.top_tokens(1))[0].token_id == expected(tiny("ouro"), [5, 6], 1)[0][0]
    with pytest.raises(InputError, match="beam_search runs at full depth"):
        asyncio.run(beam_search(context, greedy(max_loops=2)))


@both
def test_an_interrupt_at_any_step_loses_nothing(tiny, name):
    llm, (prompts, options) = load(tiny(name)), mixed_requests(name)
    runner, calls = llm._driver.loop.runner, iter(range(1, 10_000))

    def launch(plan):
        launched = type(runner).launch(runner, plan)
        if next(calls) in (2, 13, 27, 42):
            raise KeyboardInterrupt
        return launched

    runner.launch, stream = launch, llm.stream(prompts[0], greedy(12, **options[0]))
    deltas = []
    while not (deltas and deltas[-1].finish_reason):
        try:
            llm.generate([5], greedy(2))
        except KeyboardInterrupt:
            continue
        runner.launch = type(runner).launch.__get__(runner)
        deltas.append(next(stream))
        runner.launch = launch
    streamed = [n for it in deltas for n in it.token_ids], [n for it in deltas for n in it.exit_depths]
    assert streamed == expected(tiny(name), prompts[0], 12, **options[0])
    assert next(calls) > 27


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("ouro", {"max_loops": 5}, "max_loops=5 exceeds the 4 loops"),
        ("ouro", {"min_loops": 3, "max_loops": 2}, "min_loops must be an integer from 1 to 2"),
        ("ouro", {"min_loops": 0}, "min_loops"),
        ("huginn", {"exit_threshold": -0.1}, "exit_threshold"),
        ("huginn", {"exit_threshold": float("nan")}, "exit_threshold"),
        ("llama", {"exit_threshold": 0.5}, "exit_threshold needs a looped model"),
    ],
)
def test_unusable_depths_are_refused(tiny, name, options, cause):
    with pytest.raises(InputError, match=cause):
        load(tiny(name)).generate([5], SamplingParams(**options))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama", {"loops": 2}, "loops needs a looped model"),
        ("llama", {"loop_cache": "shared"}, "loop_cache needs a looped model"),
        ("ouro", {"loops": 257}, "loops must be"),
        ("ouro", {"loop_cache": "cyclic"}, "loop_cache must be one of"),
    ],
)
def test_unusable_options_are_refused(tiny, name, options, cause):
    with pytest.raises(InputError, match=cause):
        LLM(tiny(name), **options)
