"""Stop strings, spaces and offsets, with both kinds of tokenizer."""

import pytest
from support.models import save_variant
from support.serving import Served
from support.tokenizers import KINDS

from graphsafe import LLM, SamplingParams
from graphsafe.engine.stop_rules import StopRule

HELLO = [{"role": "user", "content": "Hello"}]
CALL = '{"name": "f", "arguments": {"a": "END"}}'


@pytest.fixture(scope="module", params=KINDS)
def server(request, marked):
    with Served(LLM(marked(request.param), device="cpu")) as server:
        yield server


def ids_of(server, *pieces):
    """Each is a token's name, or a text that continues the one before it."""
    tokenizer, ids = server.llm.get_tokenizer(), []
    anchor = len(tokenizer.encode("\n"))
    for it in pieces:
        ids += (
            [tokenizer.added_tokens_encoder[it]]
            if it.startswith("<")
            else tokenizer.encode(f"\n{it}")[anchor:]
        )
    return ids


def chat(server, **options):
    """Reasoning, content and what stopped it, which a stream must add up to as well."""
    create, options = server.client().chat.completions.create, {"model": "m", "messages": HELLO, **options}
    (whole,), deltas = (
        create(**options).choices,
        [it.choices[0].delta for it in create(stream=True, **options)],
    )
    found = [
        ["".join(getattr(it, name, None) or "" for it in parts) for name in ("reasoning", "content")]
        for parts in ([whole.message], deltas)
    ]
    assert found[0] == found[1]
    return *found[0], whole.stop_reason


def complete(server, prompt, **options):
    return server.client().completions.create(model="m", prompt=prompt, max_tokens=50, **options).choices[0]


def test_a_stop_string_may_be_a_special_token(server):
    with server.saying(ids_of(server, "be", "<|im_start|>", "a", "<|im_end|>", "too")):
        assert chat(server) == ("", "beatoo", None)
        assert chat(server, stop="<|im_end|>") == ("", "bea", "<|im_end|>")
        assert chat(server, stop="<|im_end|>never") == ("", "beatoo", None)
        assert complete(server, "o", stop="a<|im_end|>").text == "be"


def test_a_stop_string_applies_to_the_content_and_not_to_the_reasoning(server, monkeypatch):
    with server.saying(ids_of(server, "<think>", "a.\nb", "</think>", "\n\nthe.\nc")):
        assert chat(server, stop=".") == ("a.\nb", "the", ".")
        assert chat(server, stop="\n") == ("a.\nb", "the.", "\n")
        assert complete(server, "o", stop=".").text == "<think>a"
        (own,) = server.llm.chat(HELLO, SamplingParams(stop=".", max_tokens=50))
        assert own.outputs[0].text == "<think>a.\nb</think>\n\nthe"
        monkeypatch.setattr(StopRule, "counts", lambda *_: True)
        assert chat(server, stop=".") == ("a", "", ".")


def test_space_before_a_thought_is_no_content_but_space_before_an_answer_is(server):
    with server.saying(ids_of(server, "\n", "<think>", "a\nb", "</think>", "the")):
        assert chat(server, stop="\n") == ("a\nb", "the", None)
    for answer in ("\nthe", "\n"):
        with server.saying(ids_of(server, answer)):
            assert chat(server, stop="\n") == ("", "", "\n")


@pytest.mark.parametrize(
    ("reply", "stop", "content", "called"),
    [
        (f"a<tool_call>{CALL}</tool_call>b END c", "END", "ab ", True),
        (f"a<tool_call>{CALL}</tool_call>b", "</tool_call>", "a", True),
        (f"a<tool_call>{CALL}</tool_call>b", "<tool_call>", "a", False),
        (CALL, "END", None, True),
        ("a <function= b END c", "END", "a <function= b ", False),
    ],
)
def test_a_stop_string_does_not_cut_a_call(served, reply, stop, content, called):
    tools = [{"type": "function", "function": {"name": "f"}}]
    with served.saying(reply):
        answer = served.client().chat.completions.create(model="m", messages=HELLO, tools=tools, stop=stop)
    message = answer.choices[0].message
    assert (message.content, bool(message.tool_calls)) == (content, called)


def test_in_channels_a_stop_string_applies_to_the_final_one(tmp_path):
    tokenizer = KINDS["bytes"]()
    tokenizer.add_tokens([f"<|{it}|>" for it in ("start", "channel", "message", "end")], special_tokens=True)
    tokenizer.save_pretrained(save_variant("llama", tmp_path, vocab_size=len(tokenizer)))
    reply = "<|channel|>analysis<|message|>a.<|end|><|start|>assistant<|channel|>final<|message|>b.c<|end|>d"
    with Served(LLM(tmp_path, device="cpu")) as server, server.saying(reply):
        assert chat(server, stop=".") == ("a.", "b", ".")
        assert chat(server, stop="<|end|>") == ("a.", "b.c", "<|end|>")
        (own,) = server.llm.chat(HELLO, SamplingParams(stop=".", max_tokens=99))
        assert own.outputs[0].text == "analysisa.assistantfinalb"


def test_a_reply_is_what_its_tokens_decode_to_by_themselves(server):
    """SentencePiece's first word has a space, which is not part of the text."""
    tokenizer = server.llm.get_tokenizer()
    with server.saying(ids := tokenizer.encode("a tea", add_special_tokens=False)):
        assert chat(server)[1] == tokenizer.decode(ids) == "a tea"


@pytest.mark.parametrize(
    "end", [[], ["<|im_end|>"] * 15, ["\N{REPLACEMENT CHARACTER}" * 15], ["🌍" * 5]], ids=len
)
def test_a_completion_keeps_its_first_space(server, end):
    tokenizer = server.llm.get_tokenizer()
    prompt, more = tokenizer.encode("o") + ids_of(server, *end), ids_of(server, " a tea")
    before, after = (tokenizer.decode(it, skip_special_tokens=True) for it in (prompt, prompt + more))
    with server.saying(more):
        assert complete(server, prompt).text == after.removeprefix(before) == " a tea"


@pytest.mark.parametrize("prompt", ["a tea", " a", "the  a"])
def test_offsets_are_those_of_the_tokenizer(server, prompt):
    tokenizer, whole = server.llm.get_tokenizer(), f"{prompt} at a"
    expected = [start for start, _ in tokenizer(whole, return_offsets_mapping=True)["offset_mapping"]]
    with server.saying(ids_of(server, " at a")):
        choice = complete(server, prompt, echo=True, logprobs=0)
    assert (choice.text, choice.logprobs.text_offset) == (whole, [*expected, len(whole)])
