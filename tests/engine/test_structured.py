"""Grammars and logits processors."""

import asyncio
import json
import re
import signal
import threading
from dataclasses import replace

import jsonschema
import pytest
import torch
from support.models import (
    assert_replayed,
    greedy,
    holds_nothing,
    oracle,
    oracle_logits,
    poison,
    save_variant,
    tokens_of,
)
from support.process import run_code
from support.tokenizers import byte_tokenizer

from graphsafe import LLM, InputError, SamplingParams, StructuredOutputsParams
from graphsafe.engine import grammar_text, grammars
from graphsafe.engine.runner import Runner

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 3},
        "age": {"type": "integer", "minimum": 7, "maximum": 120},
    },
    "$defs": {"pet": {"enum": ["cat", "émeu", None]}},
    "required": ["name", "pets", "age"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    ({"regex": r"[0-9]{3}-[aé]{2,5}"}, re.compile(r"[0-9]{3}-[aé]{2,5}").fullmatch),
    ({"choice": ["the", "there", '"😀"']}, lambda text: text in ("the", "there", '"😀"')),
    ({"grammar": 'start: "(" ITEM ("," ITEM)? ")"\nITEM: /[xy]/'}, re.compile(r"\([xy](,[xy])?\)").fullmatch),
    ({"grammar": 'root ::= "a" [0-9] ("b" | "c")'}, re.compile("a[0-9][bc]").fullmatch),
]


def guided(constraint, **options):
    return SamplingParams(**{"max_tokens": 90, "seed": 1, "structured_outputs": constraint, **options})


@pytest.fixture(scope="module")
def llm(talker):
    return LLM(talker, device="cpu")


@pytest.mark.parametrize("name", ["llama", "falcon-h1"])
def test_outputs_match_alone_mixed_and_preempted_and_the_forward_pass_replays(device, long_talker, name):
    params = [guided(it, n=3) for it, _ in CONSTRAINTS] + [greedy(30)]
    roomy, tight = (
        poison(LLM(long_talker(name), device=device, dtype="float32", kv_cache_tokens=size))
        for size in (4096, 128)
    )
    prompt = "a prompt that is longer than a page"
    alone = [roomy.generate(prompt, it)[0] for it in params]
    for result, (_, matches) in zip(alone, CONSTRAINTS, strict=False):
        assert all(matches(it.text) and it.finish_reason == "stop" for it in result.outputs)
    assert len({it.text for it in alone[0].outputs}) == 3
    assert tight.generate([prompt] * len(params), params) == alone
    assert tight.stats().preemptions
    for each in (roomy, tight):
        assert holds_nothing(each)
        assert_replayed(each)


def test_greedy_takes_the_best_allowed_token_and_logprobs_are_the_models_own(device, talker):
    llm = LLM(talker, device=device, dtype="float32")
    (result,) = llm.generate("the", guided({"regex": "[0-9]{12}"}, temperature=0, logprobs=2))
    output, digits = result.outputs[0], llm.get_tokenizer().convert_tokens_to_ids(list("0123456789"))
    logits = oracle_logits(oracle(talker, device), result.prompt_token_ids, output.token_ids)
    assert output.token_ids == [digits[it] for it in logits[:, digits].argmax(1).tolist()]
    expected = logits.log_softmax(1)[range(12), output.token_ids].sum().item()
    assert output.cumulative_logprob == pytest.approx(expected, abs=2e-3)


def test_a_constraint_that_forbids_nothing_changes_nothing(device, talker):
    llm = LLM(talker, device=device, dtype="float32")
    options = {"temperature": 1, "seed": 5, "top_k": 9, "frequency_penalty": 1, "n": 3}
    processed = greedy(30, logits_processors=[lambda tokens, logits: logits], **options)
    assert llm.generate("the", processed) == llm.generate("the", greedy(30, **options))


def test_an_unfinished_output_goes_on_in_each_fork(llm):
    async def main():
        (half,) = await llm.context("the").generate(guided({"json": SCHEMA}, max_tokens=14))
        assert half.finish_reason == "length"
        ends = await half.context.generate(guided({"json": SCHEMA}, n=4))
        (fresh,) = await ends[0].context.generate(guided({"json": SCHEMA}))
        (opened,) = await llm.context("the").generate(guided({"json": SCHEMA}, max_tokens=1))
        (told,) = await opened.context.extend('"name": "Bo"').generate(guided({"json": SCHEMA}))
        return [*(half.text + it.text for it in ends), fresh.text, '{"name": "Bo"' + told.text]

    texts = asyncio.run(main())
    assert len(set(texts)) == 6
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_the_mask_is_made_after_its_forward_pass_is_launched(llm, monkeypatch):
    params, events = guided({"regex": "[0-9]{3}"}), []
    llm.generate("a", params)

    def spy(owner, name, label):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(label) or real(*args))

    spy(Runner, "launch", "forward")
    spy(grammars, "_mask", "mask")
    spy(Runner, "sample_held", "sample")
    llm.generate("a", params)
    assert events[:9] == ["forward", "mask", "sample"] * 3


def test_a_slow_mask_holds_up_nobody_else(device, talker, monkeypatch):
    llm, params = LLM(talker, device=device, dtype="float32"), guided({"regex": "[0-9]{8}"})
    expected, real, may_finish = (
        llm.generate("a", params)[0].outputs[0].text,
        grammars._mask,
        threading.Event(),
    )

    def slow(*arguments):
        if threading.current_thread() is not threading.main_thread():
            assert may_finish.wait(60)
        return real(*arguments)

    monkeypatch.setattr(grammars, "_SLOW_MASK_SECONDS", -1)
    monkeypatch.setattr(grammars, "_mask", slow)
    stream = llm.stream(
        "a", replace(params, n=8)
    )  # The first mask is found slow, and no other is made in line.
    first, before = next(stream), llm.stats().generated_tokens
    assert len(tokens_of(llm.generate("the", greedy(50)))[0]) == 50
    assert llm.stats().generated_tokens == before + 50
    may_finish.set()
    assert first + "".join(it for it in stream if it.completion == 0) == expected


def test_logits_processors_see_the_tokens_so_far_and_run_before_the_mask(device, talker):
    llm, seen = LLM(talker, device=device), []
    seven, letter = llm.get_tokenizer().convert_tokens_to_ids(["7", "x"])

    def favour(tokens, logits):
        logits[letter], logits[seven] = 1000, 100
        return logits

    def watch(prompt, tokens, logits):
        seen.append((prompt, tokens, logits.argmax().item(), logits.dtype))
        return logits

    (result,) = llm.generate([5, 6], guided({"regex": "[0-9]{3}"}, logits_processors=[favour, watch]))
    assert result.outputs[0].text == "777"
    assert seen == [([5, 6], [seven] * count, letter, torch.float32) for count in range(3)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"logits_processors": [lambda tokens, logits: logits + 1 / (3 - len(tokens))]},
            ZeroDivisionError,
            "div",
        ),
        ({"logits_processors": [lambda tokens, logits: logits[:5]]}, InputError, r"263 logits.*\[5\]"),
        ({"logits_processors": [lambda tokens, logits: None]}, InputError, "not None"),
    ],
)
def test_a_failure_midway_is_only_its_own_requests(llm, options, error, message):
    expected, bystander = tokens_of(llm.generate("the", greedy(20)))[0], llm.stream("the", greedy(20))
    tokens = next(bystander).token_ids
    with pytest.raises(error, match=message):
        llm.generate("a", greedy(**options))
    with pytest.raises(error, match=message):
        asyncio.run(llm.context("a").generate(greedy(**options)))
    assert tokens + [token for delta in bystander for token in delta.token_ids] == expected
    assert holds_nothing(llm)


def test_a_bias_that_bans_all_that_the_grammar_allows_ends_only_its_own_output(llm):
    banned = greedy(structured_outputs={"choice": ["!"]}, logit_bias={3: -float("inf")})
    bad, good = llm.generate(["a", "the"], [banned, greedy(20)])
    assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
    assert tokens_of([good]) == tokens_of(llm.generate("the", greedy(20)))
    assert holds_nothing(llm)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"schema": {}}, "takes one of"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"type": "colour"}}, "schema is unusable.*colour"),
        ({"json": {"$ref": "https://example.com/a"}}, "schema is unusable"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "schema is unusable"),
        ({"json": {"$ref": "#"}}, "schema is unusable"),
        ({"regex": "("}, "regex is unusable"),
        ({"regex": "a" * (2**20 + 1)}, "characters at most"),
        ({"choice": []}, "one or more"),
        ({"choice": "yes"}, "must be a list"),
        ({"grammar": "start: nothing"}, "grammar is unusable.*nothing"),
    ],
)
def test_an_unusable_constraint_is_refused_before_any_work(llm, constraint, message):
    steps = llm.stats().steps
    with pytest.raises(InputError, match=message):
        llm.generate("a", guided(constraint))
    assert llm.stats().steps == steps


@pytest.mark.parametrize("guarded", [True, False])
def test_deep_grammars_do_not_crash_the_process(talker, guarded):
    finished = run_code(
        """
        import sys
        from graphsafe import LLM, InputError, SamplingParams
        from graphsafe.engine import grammar_text
        if sys.argv[2] == "False":
            grammar_text._HARMLESS_CHARACTERS = 1 << 30
        llm, deep = LLM(sys.argv[1], device="cpu"), 20_000
        def chain(name):
            links = "".join(f'{name}{it}: "x" {name}{it + 1}\\n' for it in range(deep))
            return f'start: {name}0\\n{links}{name}{deep}: "x"'
        refs = {str(it): {"type": "array", "items": {"$ref": f"#/$defs/{it + 1}"}} for it in range(10_000)}
        for constraint in (
            {"json": {"$defs": {**refs, "10000": {}}, "$ref": "#/$defs/0"}},
            {"regex": "(" * deep + "a" + ")" * deep},
            {"grammar": "start: " + "(" * deep + '"a"' + ")" * deep},
            {"grammar": "root ::= " + "(" * deep + '"a"' + ")" * deep},
            {"grammar": chain("a")},
            {"grammar": chain("A")},
        ):
            try:
                llm.generate("a", SamplingParams(structured_outputs=constraint, max_tokens=2))
            except InputError as error:
                assert len(str(error)) < 400
            print("survived", flush=True)
        """,
        talker,
        guarded,
    )
    expected = (6, 0) if guarded else (0, -signal.SIGSEGV)
    assert (finished.stdout.count("survived"), finished.returncode) == expected, finished.stderr[-500:]


def test_a_long_constraint_works_and_a_ruinous_one_is_given_up(llm, monkeypatch):
    choices = [f"é{number}" for number in range(3000)]
    assert llm.generate("a", guided({"choice": choices}))[0].outputs[0].text in choices
    monkeypatch.setattr(grammar_text, "_TRIAL_SECONDS", 1)
    with pytest.raises(InputError, match=r"to compile|too large"):
        llm.generate("a", guided({"regex": "a?" * 100_000}))


def test_many_that_ask_at_once_compile_a_constraint_once(llm, monkeypatch):
    compiled, real = [], grammars.grammar_of
    monkeypatch.setattr(grammars, "grammar_of", lambda *it: compiled.append(it) or real(*it))

    async def main():
        tasks = [
            asyncio.create_task(llm.context("a").generate(guided({"choice": ["\x7f\n"]}))) for _ in range(9)
        ]
        await asyncio.sleep(0)
        tasks.pop(0).cancel()
        return {branch.text for (branch,) in await asyncio.gather(*tasks)}

    assert (asyncio.run(main()), len(compiled)) == ({"\x7f\n"}, 1)


def test_a_constraint_may_spell_an_added_token(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(save_variant("llama", tmp_path, vocab_size=272))
    llm = LLM(tmp_path, device="cpu")
    for constraint in (
        {"regex": '"<think>"'},
        {"json": {"const": "<think>"}},
        {"grammar": 'start: /"/ <think> /"/'},
    ):
        assert llm.generate("a", guided(constraint))[0].outputs[0].text == '"<think>"'


def test_a_pydantic_model_and_any_object(llm):
    pydantic = pytest.importorskip("pydantic")

    class Verdict(pydantic.BaseModel, extra="forbid"):
        guilty: bool

    (result,) = llm.generate("a", guided(StructuredOutputsParams(json=Verdict), ignore_eos=True))
    assert isinstance(Verdict.model_validate_json(result.outputs[0].text).guilty, bool)
    closing = {llm.get_tokenizer().convert_tokens_to_ids(it): 4 for it in '}"'}
    (result,) = llm.generate("a", guided({"json_object": True}, logit_bias=closing))
    assert isinstance(json.loads(result.outputs[0].text), dict)
