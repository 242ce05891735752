"""Logits that give no token end their own request with an error, and touch no other."""

import asyncio
import functools
import json

import pytest
import torch
from support.models import (
    assert_replayed,
    greedy,
    holds_nothing,
    oracle,
    oracle_generate,
    oracle_logits,
    poison,
    random_prompts,
    save_variant,
    spoil_token,
    tokens_of,
)
from support.serving import Served, events_of
from support.tokenizers import byte_tokenizer

from graphsafe import LLM, EngineError
from graphsafe.cli import run
from graphsafe.engine.completion import Completion
from graphsafe.engine.sharing import Sharing

SPOILED = 262
SHARED, OTHER, TAIL = random_prompts(40, 21, 30, vocabulary=SPOILED)
BAD = [*SHARED, SPOILED, *TAIL]


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    @functools.cache
    def folder(name="llama"):
        saved = spoil_token(save_variant(name, tmp_path_factory.mktemp(name)), SPOILED)
        byte_tokenizer().save_pretrained(saved)
        return saved

    return folder


@pytest.fixture(params=["llama", "falcon-h1", "llama ngram", "llama draft_model", "qwen3-moe-half-dense"])
def llm_and_oracle(request, device, spoiled):
    name, _, method = request.param.partition(" ")
    config = {"method": method, "num_speculative_tokens": 3, "step_cost": 1}
    config |= {"model": str(spoiled(name))} if method == "draft_model" else {}
    options = {"dtype": "float32", "kv_cache_tokens": 1024, "speculative_config": config if method else None}
    model = oracle(spoiled(name))
    llm = poison(LLM(spoiled(name), device=device, **options), retries=True)
    return llm, lambda prompt: oracle_generate(model, prompt, 8, suppress_tokens=[SPOILED])[0]


def healthy():
    return greedy(8, logit_bias={SPOILED: -torch.inf})


def ban_all_after(count):
    return lambda tokens, logits: logits if len(tokens) < count else logits.fill_(-torch.inf)


def test_nan_ends_its_request_alone_and_leaves_nothing_in_the_cache(llm_and_oracle):
    llm, expected = llm_and_oracle
    later = greedy(8, logit_bias={SPOILED: 1000})  # It writes the token, and fails in the next step.
    bad, good, late = llm.generate([BAD, OTHER, TAIL], [healthy(), healthy(), later])
    for result, tokens in ((bad, []), (late, [SPOILED])):
        (output,) = result.outputs
        assert (output.finish_reason, output.token_ids) == ("error", tokens)
        assert "NaN" in output.stop_reason
    assert tokens_of([good]) == [expected(OTHER)]
    after = llm.generate([SHARED + OTHER, TAIL], healthy())
    assert [it.num_cached_tokens for it in after] == [0, 0]
    assert tokens_of(after) == [expected(SHARED + OTHER), expected(TAIL)]
    assert llm.generate(OTHER, healthy())[0].num_cached_tokens
    assert holds_nothing(llm)
    assert_replayed(llm, 0.2)


def test_a_neighbour_with_the_same_start_is_unharmed(llm_and_oracle):
    llm, expected = llm_and_oracle
    bad, good = llm.generate([BAD, SHARED + OTHER], greedy(8, n=2, logit_bias={SPOILED: -torch.inf}))
    assert [it.finish_reason for it in bad.outputs] == ["error"] * 2
    assert [it.token_ids for it in good.outputs] == [expected(SHARED + OTHER)] * 2
    assert holds_nothing(llm)


def test_without_a_second_try_that_neighbour_would_fail_too(spoiled, monkeypatch):
    monkeypatch.setattr(Completion, "retry_if_borrowed", lambda _: False)
    results = LLM(spoiled(), device="cpu").generate([BAD, SHARED + OTHER], healthy())
    assert [it.outputs[0].finish_reason for it in results] == ["error", "error"]


def test_that_neighbour_is_scored_and_guided_as_if_it_were_alone(spoiled, device):
    async def beside_the_bad_one(llm):
        bad = asyncio.ensure_future(llm.context(BAD).generate(healthy()))
        guided = greedy(4, logits_processors=[lambda _, logits: logits], logit_bias={SPOILED: -torch.inf})
        good = asyncio.gather(llm.context(SHARED).score([OTHER]), llm.context(SHARED).generate(guided))
        return (await asyncio.gather(bad, good, return_exceptions=True))[1]

    model = oracle(spoiled())
    (score,), (branch,) = asyncio.run(beside_the_bad_one(LLM(spoiled(), device=device, dtype="float32")))
    logprobs = oracle_logits(model, SHARED, OTHER).log_softmax(1)[range(len(OTHER)), OTHER]
    assert score == pytest.approx(logprobs.sum().item(), abs=0.01)
    assert branch.token_ids == oracle_generate(model, SHARED, 4, suppress_tokens=[SPOILED])[0]


def test_nan_that_was_left_in_the_cache_unseen_harms_nobody_and_then_goes(spoiled, monkeypatch):
    """As by a request that is cancelled before its first token."""
    llm = LLM(spoiled(), device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(Sharing, "distrust", lambda *_: None)
        llm.generate(BAD, healthy())
    results = [llm.generate(SHARED + OTHER, healthy())[0] for _ in range(3)]
    expected = oracle_generate(oracle(spoiled()), SHARED + OTHER, 8, suppress_tokens=[SPOILED])[0]
    assert tokens_of(results) == [expected] * 3
    assert [it.num_cached_tokens > 0 for it in results] == [False, False, True]


def test_if_its_pages_stayed_in_the_cache_they_would_be_reused(spoiled, monkeypatch):
    monkeypatch.setattr(Sharing, "distrust", lambda *_: None)
    llm = LLM(spoiled(), device="cpu")
    assert [llm.generate(BAD, healthy())[0].num_cached_tokens > 0 for _ in range(2)] == [False, True]


def test_a_mask_that_bans_every_token_ends_its_request_alone(llm_and_oracle):
    llm, expected = llm_and_oracle
    banning = greedy(8, logits_processors=[ban_all_after(2)], logit_bias={SPOILED: -torch.inf})
    bad, good = llm.generate([SHARED, OTHER], [banning, healthy()])
    assert tokens_of([bad, good]) == [expected(SHARED)[:2], expected(OTHER)]
    assert (bad.outputs[0].finish_reason, good.outputs[0].finish_reason) == ("error", "length")
    assert "banned" in bad.outputs[0].stop_reason
    assert llm.generate(SHARED, healthy())[0].num_cached_tokens == 0


def test_a_processor_may_force_a_token_with_infinity(spoiled, device):
    forcing = greedy(
        3,
        logits_processors=[lambda _, logits: logits.index_fill(0, logits.new_tensor([7]).long(), torch.inf)],
    )
    assert tokens_of(LLM(spoiled(), device=device).generate(OTHER, forcing)) == [[7, 7, 7]]


def test_streams_contexts_and_the_server_report_it(spoiled):
    llm = LLM(spoiled(), device="cpu")
    assert [(it, it.finish_reason) for it in llm.stream(BAD, healthy())] == [("", "error")]
    with pytest.raises(EngineError, match="NaN"):
        asyncio.run(llm.context(BAD).generate(healthy()))
    with Served(llm) as server:
        for route, more in (
            ("/v1/completions", {}),
            ("/v1/completions", {"stream": True}),
            ("/v1/completions", {"echo": True, "logprobs": 1, "max_tokens": 0}),
            ("/v1/programs/self_consistency", {}),
            ("/v1/programs/beam_search", {}),
        ):
            status, answer = server.call(route, {"prompt": BAD, **more})
            assert (status, "NaN" in answer["error"]["message"]) == (500, True)
        status, text = server.call(
            "/v1/completions", {"prompt": OTHER, "logit_bias": {SPOILED: 100}, "stream": True}
        )
        assert events_of(text)[-1]["error"]["code"] == "no_token" if status == 200 else status == 500
        assert server.call("/health")[0] == 200
        assert server.call("/v1/completions", {"prompt": OTHER, "max_tokens": 1})[0] == 200


def test_the_command_writes_every_answer_and_then_fails(spoiled, tmp_path, capsys):
    (file := tmp_path / "prompts.jsonl").write_text(
        "\n".join(json.dumps({"prompt_token_ids": it}) for it in (BAD, OTHER))
    )
    options = ["generate", "--model", str(spoiled()), "--max-tokens", "1", "--ignore-eos"]
    assert run([*options, "--input", str(file)]) == 1
    out, err = capsys.readouterr()
    assert [json.loads(it)["finish_reason"] for it in out.splitlines()] == ["error", "length"]
    assert "line 1" in err
    assert run([*options, "--raw", byte_tokenizer().decode([SPOILED]) + "a"]) == 1
