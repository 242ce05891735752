"""What clients rely on, through the openai package and a real socket."""

import json
import shutil

import jsonschema
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.models import (
    SMOLLM2,
    assert_replayed,
    greedy,
    oracle,
    oracle_logits,
    random_prompts,
    save_variant,
)
from support.serving import Served, events_of
from support.tokenizers import TEMPLATE, byte_tokenizer

from graphsafe import LLM

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"extra_body": {"ignore_eos": True}}
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY |= {"$defs": {"city": {"enum": ["Oslo", "Köln"]}}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]


def chat(served, **options):
    return served.client().chat.completions.create(**{"model": "m", "messages": HELLO, **options})


def complete(served, **options):
    return served.client().completions.create(**{"model": "m", "prompt": "the", **options})


def both_ways(served, **options):
    """Reasoning, content, calls and the finish reason, which a stream must add up to as well."""
    (whole,) = chat(served, **options).choices
    message, pieces = whole.message, [chunk.choices[0] for chunk in chat(served, stream=True, **options)]
    calls = [call for piece in pieces for call in piece.delta.tool_calls or ()]
    assert [it.index for it in calls] == list(range(len(calls)))
    assert len({it.id for it in [*calls, *(message.tool_calls or ())] if it.id}) == 2 * len(calls)
    found = [
        (
            *("".join(getattr(it, name, None) or "" for it in parts) for name in ("reasoning", "content")),
            [(it.function.name, json.loads(it.function.arguments)) for it in made],
            last.finish_reason,
        )
        for parts, made, last in (
            ([message], message.tool_calls or (), whole),
            ([piece.delta for piece in pieces], calls, pieces[-1]),
        )
    ]
    assert found[0] == found[1]
    for it in (message, *(piece.delta for piece in pieces)):
        assert getattr(it, "reasoning", None) == getattr(it, "reasoning_content", None)
    return found[0]


def test_a_chat_equals_the_library_and_has_one_start_token(served):
    (expected,) = served.llm.chat(HELLO, greedy(20, temperature=1, seed=2, n=3))
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    options = {
        "messages": parts,
        "max_completion_tokens": 20,
        "max_tokens": 3,
        "seed": 2,
        "n": 3,
        "stop": None,
    }
    answer = chat(served, **options, **ENDLESS)
    assert [it.message.content for it in answer.choices] == [it.text for it in expected.outputs]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        len(expected.prompt_token_ids),
        60,
    )
    assert served.call("/tokenize", {"messages": HELLO})[1]["tokens"].count(1) == 1
    texts, reasons = [""] * 3, []
    for chunk in chat(served, stream=True, **options, **ENDLESS):
        (choice,) = chunk.choices
        texts[choice.index] += choice.delta.content or ""
        reasons += [choice.finish_reason] * bool(choice.finish_reason)
    assert (texts, reasons) == ([it.text for it in expected.outputs], ["length"] * 3)


def test_usage_in_a_stream_comes_only_when_asked_for(served):
    def stream(**options):
        body = {
            "messages": HELLO,
            "max_tokens": 5,
            "ignore_eos": True,
            "stream": True,
            "return_token_ids": True,
        }
        return events_of(served.call("/v1/chat/completions", {**body, "stream_options": options})[1])

    plain = stream()
    assert not any("usage" in it or not it["choices"] for it in plain)
    assert (plain[0]["choices"][0]["delta"]["role"], len(plain[0]["choices"][0]["token_ids"])) == (
        "assistant",
        1,
    )
    *chunks, last = stream(include_usage=True)
    assert all(it["usage"] is None and it["choices"] for it in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 5)
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == last["usage"]["prompt_tokens"] - 1
    *chunks, _ = stream(include_usage=True, continuous_usage_stats=True)
    counts = [it["usage"]["completion_tokens"] for it in chunks]
    assert counts == sorted(set(counts))
    assert counts[-1] == 5


def test_a_stream_shows_no_part_of_a_stop_string_or_of_a_character(served):
    with served.saying("café 😀 ST or STOP and more"):
        options = {"stop": ["1", "2", "3", "4", "5", "STOP"], "max_tokens": 50}
        pieces = [it.choices[0].text for it in complete(served, stream=True, **options)]
        assert "".join(pieces) == complete(served, **options).choices[0].text == "café 😀 ST or "


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_batches_of_token_prompts_as_transformers_does(served, long_talker, stream):
    prompts, model = random_prompts(40, 1, 7), oracle(long_talker())
    options = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "n": 2, "stream": stream}
    for _ in range(2):  # The second time, the prompts are in the cache.
        answer = complete(served, prompt=prompts, **options)
        choices = sorted(
            [it.choices[0] for it in answer] if stream else answer.choices, key=lambda it: it.index
        )
        for choice, prompt in zip(choices, [it for it in prompts for _ in range(2)], strict=True):
            expected, found = (
                oracle_logits(model, prompt[:1], [*prompt[1:], 0]).log_softmax(1),
                choice.logprobs,
            )
            best, targets = expected.max(1).values, [*prompt[1:], expected[-1].argmax().item()]
            assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
            assert found.token_logprobs[1:] == pytest.approx(expected[range(len(prompt)), targets], abs=1e-3)
            assert [max(it.values()) for it in found.top_logprobs[1:]] == pytest.approx(best, abs=1e-3)
            rated = zip(found.tokens[1:], found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
            assert all(top[token] == logprob for token, logprob, top in rated)


def test_echo_of_text_has_offsets_and_may_generate_nothing(served):
    answer = complete(served, prompt="the ü!", echo=True, logprobs=0, max_tokens=0)
    (choice,) = answer.choices
    assert (choice.text, answer.usage.completion_tokens) == ("the ü!", 0)
    assert choice.logprobs.tokens == ["<s>", "the", " ", r"bytes:\xc3", r"bytes:\xbc", "!"]
    assert choice.logprobs.text_offset == [0, 0, 3, 4, 4, 5]


def test_chat_logprobs_have_the_bytes_of_split_characters(served):
    with served.saying("ü!"):
        content = chat(served, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert bytes(byte for it in content[:-1] for byte in it.bytes).decode() == "ü!"
    for entry in content:
        best = [it.logprob for it in entry.top_logprobs]
        assert (len(best), best) == (3, sorted(best, reverse=True))
        assert entry.logprob <= best[0] < 0


def test_response_formats(served):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    answer = served.client().chat.completions.parse(model="m", messages=HELLO, response_format=Verdict, n=3)
    assert all(isinstance(it.message.parsed, Verdict) for it in answer.choices)
    closing = {served.llm.get_tokenizer().convert_tokens_to_ids(it): 4 for it in '}"'}
    answer = chat(served, response_format={"type": "json_object"}, logit_bias=closing, seed=1)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)
    for extra in ({"guided_choice": ["x", "y"]}, {"structured_outputs": {"regex": "[xy]"}}):
        assert complete(served, extra_body=extra).choices[0].text in ("x", "y")


OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'


@pytest.mark.parametrize(
    ("said", "reasoning", "content", "calls"),
    [
        (f"Well.\n<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>{OSLO}</tool_call>", "", "Well.", 2),
        (f"<think>\nHm.\n</think>\n\n<tool_call>{OSLO}</tool_call>", "Hm.", "", 1),
        (OSLO.replace("arguments", "parameters"), "", "", 1),
        ("<think>a < b</think>It is.", "a < b", "It is.", 0),
        ('{"name": "Oslo"}', "", '{"name": "Oslo"}', 0),
    ],
)
def test_tool_calls_and_reasoning(served, said, reasoning, content, calls):
    with served.saying(said):
        expected = (
            reasoning,
            content,
            [("weather", {"city": "Oslo"})] * calls,
            "tool_calls" if calls else "stop",
        )
        assert both_ways(served, tools=TOOLS) == expected
        assert len(both_ways(served, tools=TOOLS, parallel_tool_calls=False)[2]) == min(calls, 1)
        assert both_ways(served, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


def test_a_forced_call_follows_its_schema(served):
    named = {"type": "function", "function": {"name": "weather"}}
    *_, [(name, arguments)], reason = both_ways(served, tools=TOOLS, tool_choice=named, seed=1)
    jsonschema.validate(arguments, CITY)
    assert (name, reason) == ("weather", "tool_calls")
    answer = chat(served, tools=TOOLS, tool_choice="required", n=32, temperature=100, seed=1)
    assert {it.message.tool_calls[0].function.name for it in answer.choices} == {"weather", "time"}


def test_with_tools_and_a_schema_the_model_may_call_or_answer(served):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    answer = chat(served, tools=TOOLS, response_format=wanted, n=32, temperature=100, seed=1)
    texts = [it.message.content for it in answer.choices if not it.message.tool_calls]
    assert 0 < len(texts) < 32
    assert all(json.loads(it)["city"] for it in texts)


def model_with(folder, template=TEMPLATE, special=()):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.save_pretrained(save_variant("llama", folder, vocab_size=288, max_position_embeddings=1024))
    return Served(LLM(folder, device="cpu"))


def test_tools_and_past_calls_reach_the_prompt(served, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": "Be"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]

    def prompt(server):
        tokens = server.call("/tokenize", {"messages": messages, "tools": TOOLS})[1]["tokens"]
        assert chat(server, messages=messages, tools=TOOLS, max_tokens=1).usage.prompt_tokens == len(tokens)
        return server.call("/detokenize", {"tokens": tokens})[1]["prompt"]

    assert all(it in prompt(served) for it in ("[system]Be", '"name": "time"', f"<tool_call>\n{OSLO}"))
    template = "{{ tools[1].function.name }} {{ messages[1].tool_calls[0].function.arguments.city }}"
    with model_with(tmp_path, template) as server:
        assert prompt(server) == "time Oslo"


def test_a_template_that_takes_one_call_a_turn_and_one_instruction(tmp_path):
    """It is as strict as those of Llama 3 and gpt-oss."""
    template = (
        "<|channel|>{{ messages[0].content }}"
        "{% for tool in tools %}{{ '/' + tool.function.description }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}{% if 'tool_calls' in m %}"
        "{{ m.tool_calls[0].function.name }}={% else %}{{ m.content }};{% endif %}{% endfor %}"
    )
    calls = [{"id": it, "function": {"name": it, "arguments": ""}} for it in ("weather", "time")]
    messages = [{"role": "system", "content": it} for it in "ab"] + [
        {"role": "assistant", "tool_calls": calls}
    ]
    messages += [{"role": "tool", "tool_call_id": it, "content": it[0]} for it in ("time", "weather")]
    with model_with(tmp_path, template) as server:
        tokens = server.call("/tokenize", {"messages": messages, "tools": TOOLS})[1]["tokens"]
        text = server.call("/detokenize", {"tokens": tokens})[1]["prompt"]
    assert text == "<|channel|>a\n\nb//weather=w;time=t;"


def test_tags_that_are_special_tokens_and_a_template_that_opens_the_thought(tmp_path):
    with model_with(tmp_path, TEMPLATE + "<think>\n", ["<think>", "</think>", "<|other|>"]) as server:
        with server.saying("Hm.</think>Y<|other|>es"):
            assert both_ways(server)[:2] == ("Hm.", "Yes")
        assert both_ways(server, extra_body={"guided_choice": ["No"]})[:2] == ("", "No")


def test_the_channels_of_gpt_oss(tmp_path):
    marks = [f"<|{it}|>" for it in ("start", "channel", "message", "end", "constrain")]
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
    with model_with(tmp_path, special=marks) as server:
        with server.saying(f"{thought}<|channel|>final<|message|>Yes"):
            assert both_ways(server) == ("Hm.", "Yes", [], "stop")
        with server.saying(thought + call):
            assert both_ways(server, tools=TOOLS, tool_choice="none")[2] == []
            assert both_ways(server, tools=TOOLS) == (
                "Hm.",
                "",
                [("weather", {"city": "Oslo"})],
                "tool_calls",
            )


def test_tokenizing_and_metrics(served):
    _, answer = served.call("/tokenize", {"prompt": "the é", "add_special_tokens": False})
    assert answer["tokens"] == served.call("/tokenize", {"prompt": "the é"})[1]["tokens"][1:]
    assert served.call("/detokenize", {"tokens": answer["tokens"]}) == (200, {"prompt": "the é"})
    assert served.call("/tokenizer_info")[1]["eos_token"] == "</s>"
    complete(served)
    served.call("/no%0Asuch%22route")
    page, stats = served.call("/metrics")[1], served.llm.stats()
    samples = [it for family in text_string_to_metric_families(page) for it in family.samples]
    values = {(it.name.removeprefix("graphsafe_"), *sorted(it.labels.values())): it.value for it in samples}
    assert values["steps_total", "decode", "replayed"] == stats.steps_by_kind["decode"].replayed > 0
    assert values["graph_replays_total",] == stats.graphs.replays
    assert values["cache_pages_free",] == stats.total_pages
    assert values["requests_total", "404", "unknown"] == 1


def test_the_api_key(served):
    with Served(served.llm, api_key="sécret") as server:
        assert server.call("/health")[0] == 200
        for route, body in (
            ("/v1/models", None),
            ("/tokenize", {"prompt": "a"}),
            ("/v1/programs/beam_search", {}),
        ):
            assert (
                server.call(route, body)[0] == server.call(route, body, Authorization="Bearer \xff")[0] == 401
            )
        assert server.call("/v1/models", Authorization="bearer sécret".encode())[0] == 200
    with Served(served.llm, api_key="secret") as server:
        assert [it.id for it in server.client("secret").models.list()] == ["m"]
        with pytest.raises(openai.AuthenticationError):
            server.client("secre").models.retrieve("m")


def test_programs(served, tmp_path):
    (mine := tmp_path / "mine.py").write_text(
        "async def main(context, params, *, width: int = 2, fail=False):\n"
        "    assert not fail, 'private'\n"
        "    await context.score([[5]] * width)\n"
        "    return {'width': width, 'tokens': params.max_tokens, 'context': context}\n"
    )
    shutil.copy(mine, tmp_path / "hidden.py")
    with Served(served.llm, [mine]) as server:

        def run(name, **body):
            return server.call(f"/v1/programs/{name}", {"messages": HELLO, "max_tokens": 4, **body})

        for name, option, count in (
            ("self_consistency", "samples", 3),
            ("graph_of_thought", "proposals", 5),
            ("tree_of_thought", "keep", 3),
            ("beam_search", "num_beams", 2),
        ):
            status, answer = run(name, seed=1, **{option: count})
            assert (status, len(answer["result"]["candidates"])) == (200, count)
            assert run(name, **{option: 10**6})[1]["error"]["param"] == option
        assert run("mine", messages=None, prompt="a")[1]["result"] == {
            "width": 2,
            "tokens": 4,
            "context": "<s>a",
        }
        assert [run(it)[0] for it in ("hidden", "hidden.py", "..%2Fhidden.py")] == [404] * 3
        assert run("self_consistency", extract="lambda it: it")[1]["error"]["param"] == "extract"
        assert run("mine", width=4097)[0] == 400
        status, answer = run("mine", fail=True)
        assert (status, "private" in str(answer)) == (500, False)


@pytest.mark.hub
def test_the_real_smollm2():
    with Served(LLM(SMOLLM2, device="cpu")) as server:
        question = [{"role": "user", "content": "What is the capital of Norway?"}]
        assert (
            "Oslo" in chat(server, messages=question, temperature=0, max_tokens=12).choices[0].message.content
        )
        wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        answer = chat(server, messages=question, temperature=0, response_format=wanted)
        assert json.loads(answer.choices[0].message.content) == {"city": "Oslo"}


def test_a_looped_model_takes_depths_and_reports_them_and_drafts_change_nothing(device, long_talker):
    drafts = {"method": "self", "num_speculative_tokens": 2}
    llm = LLM(long_talker("ouro"), device=device, dtype="float32", speculative_config=drafts)
    plain, client = LLM(long_talker("ouro"), device="cpu"), {"max_tokens": 16, "temperature": 0}
    with Served(llm) as served:
        for options in ({"exit_threshold": 0.7, "min_loops": 2}, {"max_loops": 3}):
            expected = plain.chat(HELLO, greedy(16, **options))[0].outputs[0]
            asked = {**client, "extra_body": {"ignore_eos": True, **options}}
            (choice,) = chat(served, **asked).choices
            assert (choice.message.content, choice.exit_depths) == (expected.text, expected.exit_depths)
            chunks = chat(served, **asked, stream=True)
            assert [depth for it in chunks for depth in it.choices[0].exit_depths] == expected.exit_depths
        with pytest.raises(openai.BadRequestError) as raised:
            chat(served, extra_body={"max_loops": 9})
        assert raised.value.param == "max_loops"
        assert f"graphsafe_drafted_tokens_total {llm.stats().drafted_tokens}.0" in served.call("/metrics")[1]
        assert llm.stats().drafted_tokens
        assert_replayed(llm)
