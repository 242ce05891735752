"""Whatever is drafted, the output is that of plain decoding."""

import asyncio
import functools
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support.looped import THRESHOLDS, Oracle
from support.models import (
    SMOLLM2,
    assert_replayed,
    greedy,
    holds_nothing,
    oracle,
    oracle_generate,
    poison,
    random_prompts,
    save_variant,
    tokens_of,
)

from graphsafe import LLM, InputError, SamplingParams
from graphsafe.bench.speculation import TASKS
from graphsafe.engine import step
from graphsafe.engine.hindsight import would_have_accepted
from graphsafe.engine.plans import Sequence
from graphsafe.engine.sharing import Sharing
from graphsafe.kernels.drafts import look_up
from graphsafe.layers import mamba


def load(folder, device="cpu", method=None, drafts=3, settings=None, **options):
    """It never backs off, unless the settings say so."""
    config = {"method": method, "num_speculative_tokens": drafts, "step_cost": 1, **(settings or {})}
    options = {"device": device, "dtype": "float32", "kv_cache_tokens": 1024, **options}
    return poison(LLM(folder, speculative_config=config if method else None, **options))


@pytest.fixture(scope="session")
def likeness(tiny, tmp_path_factory):
    """A draft model that is often right: the small Llama, with noise on its weights."""
    folder, generator = (
        save_variant("llama", tmp_path_factory.mktemp("likeness")),
        torch.Generator().manual_seed(1),
    )
    tensors = load_file(folder / "model.safetensors")
    noisy = {
        name: it + 0.06 * it.std() * torch.randn(it.shape, generator=generator)
        for name, it in tensors.items()
    }
    save_file(noisy, folder / "model.safetensors")
    return folder


@pytest.fixture
def speculating(tiny, likeness):
    def llm(name, method, device="cpu", **options):
        settings = {"draft_model": {"model": likeness}, "self": {"draft_loops": 3}}.get(method)
        return load(tiny(name), device, method, settings=settings, **options)

    return llm


FEW_TOKENS = dict.fromkeys(
    range(10, 14), 30.0
)  # Random weights then repeat themselves, so drafts are accepted.
EACH_METHOD = [("llama", "ngram"), ("llama", "draft_model"), ("ouro", "self"), ("huginn", "self")]


def some_stand_and_some_fall(llm):
    stats = llm.stats()
    return 0 < stats.accepted_tokens < stats.drafted_tokens and sum(stats.steps_by_kind["verify"]) > 0


@functools.cache
def greedy_by_oracle(folder, name, prompt, new_tokens):
    if name in THRESHOLDS:
        return Oracle(folder).generate(prompt, new_tokens)[0]
    return oracle_generate(oracle(folder), prompt, new_tokens)[0]


@pytest.mark.parametrize(("name", "method"), EACH_METHOD)
@pytest.mark.parametrize("graphs", ["full", "piecewise", "off"])
def test_greedy_output_is_the_oracles(device, tiny, speculating, name, method, graphs):
    llm = speculating(name, method, device, graphs=graphs, kv_cache_tokens=144, max_num_batched_tokens=16)
    prompts = [it * 3 for it in random_prompts(1, 4, 10)] + [[7]]
    expected = [greedy_by_oracle(tiny(name), name, tuple(it), 36) for it in prompts]
    assert tokens_of(llm.generate(prompts, greedy(36))) == expected
    assert tokens_of(llm.generate(prompts[2], greedy(36))) == expected[2:3]
    assert some_stand_and_some_fall(llm)
    assert llm.stats().preemptions
    assert holds_nothing(llm)
    if graphs != "off":
        assert_replayed(llm)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *EACH_METHOD,
        *[
            (it, "ngram")
            for it in ("mistral", "opt", "dynamic-rope", "gpt-oss", "granite-moe", "mamba2", "huginn")
        ],
        *[(it, "draft_model") for it in ("falcon-h1-biased", "ouro")],
    ],
)
def test_every_option_gives_what_it_gives_without_drafts(device, tiny, speculating, name, method):
    """So a seeded sample is the same too: each position has its own noise, whoever asks for it."""
    base = SamplingParams(max_tokens=24, ignore_eos=True, logit_bias=FEW_TOKENS, seed=1, temperature=0.7)
    params = [
        replace(base, logprobs=2, n=2),
        replace(base, temperature=0, frequency_penalty=0.3, presence_penalty=0.2),
        replace(base, repetition_penalty=1.02, top_k=3, top_p=0.9, prompt_logprobs=1),
        replace(base, stop_token_ids=[13], logit_bias={**FEW_TOKENS, 13: 28.0}),
        replace(
            base,
            logits_processors=[lambda tokens, logits: logits.roll(len(tokens))],
            max_tokens=6,
            logprobs=0,
        ),
        replace(base, max_tokens=2),
        replace(base, exit_threshold=THRESHOLDS.get(name)),
    ]
    prompts, llm = random_prompts(20, 3, 9, 1, 5, 4, 6), speculating(name, method, device)
    results, plain = (it.generate(prompts, params) for it in (llm, load(tiny(name), device)))
    for ours, theirs in zip(
        *([it for one in each for it in one.outputs] for each in (results, plain)), strict=True
    ):
        assert replace(ours, logprobs=None, cumulative_logprob=0) == replace(
            theirs, logprobs=None, cumulative_logprob=0
        )
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=2e-3)
    assert some_stand_and_some_fall(llm)
    assert_replayed(llm, on_a_cpu=0.4)
    assert holds_nothing(llm)


def second_and_third_tokens(llm, prompt, draws):
    """The first is sampled with the prompt, where there are no drafts."""
    params = SamplingParams(
        n=draws, max_tokens=4, seed=0, temperature=1.5, ignore_eos=True, logit_bias=FEW_TOKENS
    )
    return Counter(tuple(it.token_ids[1:3]) for it in llm.generate(prompt, params)[0].outputs)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_samples_have_the_models_distribution_and_a_biased_verifier_fails(
    device, tiny, speculating, monkeypatch, method
):
    prompt, few, draws = [10, 11, 12, 13, 11, 10], list(FEW_TOKENS), 600
    ids = torch.tensor([[*prompt, first, second] for first in few for second in few])
    shares = (oracle(tiny("llama"))(ids).logits[:, -3:, few] / 1.5).softmax(2).view(4, 4, 3, 4)
    joint = torch.einsum("a,ab,abc->bc", shares[0, 0, 0], shares[:, 0, 1], shares[:, :, 2]).flatten() * draws

    def chi_square():
        llm = speculating("llama", method, device, max_num_seqs=32)
        counts = second_and_third_tokens(llm, prompt, draws)
        assert llm.stats().accepted_tokens > draws / 5
        found = torch.tensor([counts[second, third] for second in few for third in few])
        return ((found - joint) ** 2 / joint).sum()

    def lenient(logits, *rest, real=step.sample_ahead):
        """It favours each draft a little, as a verifier does that accepts whatever is likely enough."""
        rows, owners, positions, history = rest[:4]
        if not rest[-1]:
            drafts = history[rows[owners, 0], positions + 1].long()[:, None]
            logits = logits.scatter_add(1, drafts, torch.full_like(logits[:, :1], 1.5))
        return real(logits, *rest)

    one_in_a_thousand = 37.7  # For 15 degrees of freedom.
    assert chi_square() < one_in_a_thousand
    if method == "ngram":
        monkeypatch.setattr(step, "sample_ahead", lenient)
        assert chi_square() > one_in_a_thousand


@pytest.mark.parametrize("name", ["falcon-h1", "mamba2"])
def test_without_the_rollback_rejected_drafts_stay_in_the_state(device, tiny, monkeypatch, name):
    def run():
        return tokens_of(load(tiny(name), device, "ngram").generate(random_prompts(9), greedy(16)))

    def hasty(*arguments, real=mamba.recur):
        return real(*arguments[:-2], False, None) if arguments[-1] is None else None

    expected = [greedy_by_oracle(tiny(name), name, tuple(random_prompts(9)[0]), 16)]
    assert run() == expected
    monkeypatch.setattr(mamba, "recur", hasty)
    assert run() != expected


@pytest.mark.parametrize(
    ("name", "method"), [("falcon-h1", "ngram"), ("llama", "draft_model"), ("ouro", "self")]
)
def test_what_speculation_leaves_in_the_cache_serves_later_forks(device, tiny, speculating, name, method):
    async def converse(llm):
        context, made = llm.context(random_prompts(30)[0]), []
        for turn, stops in enumerate(([], [11], [], [12])):
            params = SamplingParams(
                n=2, seed=turn, max_tokens=19, logit_bias=FEW_TOKENS, stop_token_ids=stops
            )
            branches = await context.generate(params)
            context = branches[0].context.extend([20 + turn] * (turn % 2))
            made += [it.token_ids for it in branches]
        return made

    llm = speculating(name, method, device)
    assert asyncio.run(converse(llm)) == asyncio.run(
        converse(load(tiny(name), device, enable_prefix_caching=False))
    )
    assert llm.stats().reused_tokens > 200
    assert_replayed(llm, on_a_cpu=0.4)
    assert some_stand_and_some_fall(llm)


@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_a_tail_with_drafts_is_verified_and_a_first_chunk_of_that_size_is_not(device, tiny, name):
    llm = load(tiny(name), device, "ngram", 4, max_num_batched_tokens=16, enable_prefix_caching=False)

    def first_steps(length, count):
        (prompt,), kinds, runner = random_prompts(length), [], llm._driver.loop.runner
        runner.launch = lambda plan: (
            kinds.append((plan.kind, plan.passes)) or type(runner).launch(runner, plan)
        )
        assert tokens_of(llm.generate(prompt, greedy(8))) == [
            greedy_by_oracle(tiny(name), name, tuple(prompt), 8)
        ]
        return [(kind, passes[-1].stage, passes[-1].rows[0].size) for kind, passes in kinds[:count]]

    assert first_steps(17, 2) == [("prefill", "finish", 16), ("verify", "verify", 5)]
    assert first_steps(5, 2) == [("prefill", "finish", 5), ("verify", "verify", 5)]
    assert_replayed(llm, on_a_cpu=0.4)


def test_a_tail_whose_state_becomes_a_checkpoint_gets_no_drafts(tiny, monkeypatch):
    def longer_is_right():
        llm = load(tiny("mamba2"), method="ngram", max_num_batched_tokens=15)
        short = [*random_prompts(15)[0], 10]
        longer = [*short, *random_prompts(5, seed=3)[0]]
        results = llm.generate([short, longer], [greedy(12, logit_bias={10: 30.0}), greedy(10)])
        assert (results[1].num_cached_tokens, llm.stats().accepted_tokens > 0) == (16, True)
        return tokens_of(results)[1] == greedy_by_oracle(tiny("mamba2"), "mamba2", tuple(longer), 10)

    assert longer_is_right()
    monkeypatch.setattr(Sharing, "copies_state", lambda *_: False)
    assert not longer_is_right()


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_a_recurrent_answer_that_ends_among_drafts_serves_the_next_turn(device, tiny, speculating, method):
    llm, plain = speculating("falcon-h1", method, device), load(tiny("falcon-h1"), device)
    for seed, prompt in enumerate(random_prompts(20, 21, 22, 23)):
        params = SamplingParams(seed=seed, max_tokens=150, logit_bias={10: 60.0, 2: 58.0}, temperature=1.5)
        (answer,) = llm.generate([2, 10, 10, 10, 2, *prompt], params)
        assert answer.outputs[0].finish_reason == "stop"
        turn = [*answer.prompt_token_ids, *answer.outputs[0].token_ids, 5, 6]
        (result,) = llm.generate(turn, greedy(6))
        assert result.num_cached_tokens == len(turn) - 2
        assert tokens_of([result]) == tokens_of(plain.generate(turn, greedy(6)))
    assert some_stand_and_some_fall(llm)


def test_the_next_step_is_launched_before_the_host_knows_what_was_accepted(tiny):
    llm, unread = load(tiny(), method="draft_model", settings={"model": tiny()}), []
    runner = llm._driver.loop.runner
    runner.launch = lambda plan: (
        unread.extend(it.sequence.unread for it in plan.verified) or type(runner).launch(runner, plan)
    )
    llm.generate(random_prompts(5), greedy(21))
    assert unread == [5, 8, 8, 8, 8]
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens == 15


def test_a_draft_model_catches_up_and_shares_cached_prefixes(tiny):
    """As the target's own twin, it is always right, unless it has missed something."""
    llm, followed = (
        load(tiny(), method="draft_model", settings={"model": tiny()}, max_num_batched_tokens=32),
        [],
    )
    runner = llm._driver.loop.runner

    def launch(plan):
        followed.extend(it.size for it in plan.followed)
        return type(runner).launch(runner, plan)

    runner.launch = launch
    llm.generate(random_prompts(3, 100, 70), greedy(20))
    assert sum(followed) > 173
    followed.clear()
    llm.generate(random_prompts(3, 100)[1], greedy(20))
    assert followed == [3]
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 40


def test_self_speculation_computes_no_loop_twice(tiny):
    llm, loops = load(tiny("ouro"), method="self"), Counter()
    runner = llm._driver.loop.runner

    def launch(plan):
        for row in (it for stage, rows in plan.passes if stage == "loop" for it in rows if it.start):
            loops[row.depth] += row.size
        return type(runner).launch(runner, plan)

    runner.launch = launch
    llm.generate(random_prompts(5), greedy(20))
    assert loops[0] == loops[1] == loops[2] == loops[3] > llm.stats().drafted_tokens > 0


@pytest.mark.parametrize("name", ["llama", "ouro"])
def test_lookup_backs_off_where_drafts_fail_and_returns_where_they_hold(device, tiny, name):
    llm = load(tiny(name), device, "ngram", settings={"step_cost": None})
    llm.generate([5], SamplingParams(max_tokens=150, ignore_eos=True, temperature=3, seed=0))
    failing = llm.stats()
    assert 0 < failing.drafted_tokens < 3 * 5
    # The penalty keeps it from repeating itself until the favoured tokens are used up, and then cannot.
    params = greedy(240, logit_bias={**dict.fromkeys(range(20, 60), 60.0), 7: 30.0}, repetition_penalty=3.0)
    (tokens,) = tokens_of(llm.generate([7], replace(params, logit_bias={**params.logit_bias, 7: 110.0})))
    assert len({*tokens[:40]}) > 30
    assert llm.stats().accepted_tokens - failing.accepted_tokens > 130
    assert_replayed(llm)


@given(st.lists(st.integers(0, 2), min_size=5, max_size=30), st.integers(1, 3), st.integers(3, 6))
def test_hindsight_knows_what_lookup_would_have_drafted(tokens, shortest, longest):
    history, known = torch.tensor([tokens], dtype=torch.int32), len(tokens) - 4
    look_up(torch.tensor([[0, known - 1, 0, 5]]), torch.zeros(1), history, shortest, longest)
    accepted = (history[0, known:] == torch.tensor(tokens[known:])).cumprod(0).sum()
    assert would_have_accepted(Sequence(tokens, 99), 4, shortest, longest) == accepted


@pytest.mark.parametrize(("step_cost", "least", "most"), [(1, 150, 200), (1.3, 5, 30), (4.5, 0, 0)])
def test_a_draft_model_that_fails_is_only_probed(tiny, step_cost, least, most):
    llm = load(tiny(), method="draft_model", settings={"model": tiny("qwen3"), "step_cost": step_cost})
    llm.generate([5], greedy(200))
    assert least <= sum(llm.stats().steps_by_kind["verify"]) <= most


def test_short_requests_do_not_each_learn_that_drafts_fail(tiny):
    llm = load(tiny(), method="draft_model", settings={"model": tiny("qwen3"), "step_cost": 2})
    for prompt in random_prompts(*[3] * 40):
        llm.generate(prompt, greedy(6))
    assert 0 < sum(llm.stats().steps_by_kind["verify"]) < 40


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_answer(tiny, tmp_path):
    small = save_variant("llama", tmp_path, num_hidden_layers=1)
    target = save_variant("llama", tmp_path / "deep", num_hidden_layers=4)
    llm = load(target, method="draft_model", drafts=7, settings={"model": small, "step_cost": None})
    llm.generate(random_prompts(230), greedy(4))
    assert llm.stats().drafted_tokens == 0
    llm.generate(random_prompts(10), greedy(4))
    assert llm.stats().drafted_tokens > 0


def test_drafts_that_will_not_be_made_are_announced(tiny, tmp_path, caplog):
    load(tiny(), method="ngram", settings={"step_cost": None, "model": "[ngram]"})
    assert not caplog.records
    load(tiny(), method="draft_model", settings={"model": tiny(), "step_cost": None})
    load(save_variant("ouro", tmp_path, early_exit_threshold=0.5), method="self")
    assert ["set step_cost" in caplog.text, "pass exit_threshold=1" in caplog.text] == [True, True]


def test_a_batch_too_large_to_verify_decodes_plainly(tiny):
    llm = load(tiny(), method="ngram", max_num_batched_tokens=16)
    llm.generate(random_prompts(*[2] * 5), greedy(9))
    assert llm.stats().drafted_tokens == 0


def test_drafts_end_with_the_context(device, tiny):
    llm, (prompt,) = load(tiny("opt"), device, "ngram", 7, kv_cache_tokens=256), random_prompts(243)
    assert tokens_of(llm.generate(prompt, greedy(None))) == [
        greedy_by_oracle(tiny("opt"), "opt", tuple(prompt), 13)
    ]


def test_text_stops_streams_and_grammars(talker):
    text = SamplingParams(max_tokens=60, seed=2, logit_bias=dict.fromkeys((70, 71), 30.0), ignore_eos=True)
    llm, plain = load(talker, method="ngram"), load(talker)
    whole = plain.generate("hi", text)[0].outputs[0].text
    params = [
        replace(text, stop=whole[30:37]),
        replace(text, structured_outputs={"regex": "[a-z]{20}"}),
        text,
    ]
    assert llm.generate(["hi"] * 3, params) == plain.generate(["hi"] * 3, params)
    deltas = list(llm.stream("hi", text))
    assert "".join(deltas) == whole
    assert len(deltas) < sum(len(it.token_ids) for it in deltas)


@pytest.mark.hub
def test_the_real_smollm2_accepts_most_drafts_when_it_copies_a_text():
    messages, params = [{"role": "user", "content": TASKS["quoting"]}], greedy(64)
    llm = LLM(SMOLLM2, device="cpu", speculative_config={"method": "ngram", "num_speculative_tokens": 4})
    (result,) = llm.chat(messages, params)
    assert result.outputs[0].token_ids == oracle_generate(oracle(SMOLLM2), result.prompt_token_ids, 64)[0]
    assert llm.stats().steps < 32


@pytest.mark.parametrize(
    ("name", "config", "options", "cause"),
    [
        ("llama", "ngram", {}, "must be a dict"),
        ("llama", {"method": "eagle"}, {}, "method must be one of ngram, draft_model, self, not 'eagle'"),
        (
            "llama",
            {"num_speculative_tokens": None},
            {},
            "num_speculative_tokens must be an integer from 1 to 15",
        ),
        (
            "llama",
            {"num_speculative_tokens": 16},
            {},
            "num_speculative_tokens must be an integer from 1 to 15",
        ),
        ("llama", {"draft_loops": 2}, {}, "not 'draft_loops'"),
        ("llama", {"prompt_lookup_min": 4, "prompt_lookup_max": 3}, {}, "prompt_lookup_max"),
        ("llama", {"step_cost": "low"}, {}, "step_cost"),
        ("llama", {}, {"max_num_batched_tokens": 3}, "less than max_num_batched_tokens"),
        ("llama", {"method": "self"}, {}, "'self' needs a looped model"),
        ("llama", {"method": "draft_model"}, {}, "needs a model"),
        ("llama", {"method": None, "model": "mamba2"}, {}, r"recurrent \(Mamba\) layers cannot be the draft"),
        ("llama", {"method": "draft_model", "model": "ouro"}, {}, "looped model cannot be the draft"),
        ("ouro", {"method": "self", "draft_loops": 4}, {}, "draft_loops must be an integer from 1 to 3"),
        ("ouro", {"method": "self"}, {"loop_cache": "shared"}, "not loop_cache='shared'"),
    ],
)
def test_what_cannot_be_done_is_refused_at_the_start(tiny, name, config, options, cause):
    if isinstance(config, dict):
        config = {"method": "ngram", "num_speculative_tokens": 3, **config}
        config |= {"model": tiny(config["model"])} if "model" in config else {}
    with pytest.raises(InputError, match=cause):
        LLM(tiny(name), speculative_config=config, **options)


def test_an_unusable_draft_model_is_named_as_such(tiny, tmp_path):
    with pytest.raises(InputError, match=r"the draft model: .*no config\.json"):
        load(tiny(), method="draft_model", settings={"model": tmp_path})
    with pytest.raises(InputError, match="vocabulary has 300 tokens, and must be the target's, of 263"):
        load(
            tiny(), method="draft_model", settings={"model": save_variant("llama", tmp_path, vocab_size=300)}
        )
