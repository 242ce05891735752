"""Stop strings, spaces and offsets, with both kinds of tokenizer."""

import pytest
from support.serving import Served
from support.tokenizers import KINDS

from graphsafe import LLM
from graphsafe.server.replies import ChannelReply, Reply, TaggedReply

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", params=KINDS)
def server(request, marked):
    with Served(LLM(marked(request.param), device="cpu")) as server:
        yield server


def ids_of(server, *pieces):
    """Each is a token's name, or a text that continues the one before it."""
    tokenizer, ids = server.llm.get_tokenizer(), []
    anchor = len(tokenizer.encode("\n"))
    for it in pieces:
        ids += [tokenizer.added_tokens_encoder[it]] if it.startswith("<") else tokenizer.encode(f"\n{it}")[anchor:]
    return ids


def chat(server, **options):
    """Reasoning, content and what stopped it, which a stream must add up to as well."""
    create, options = server.client().chat.completions.create, {"model": "m", "messages": HELLO, **options}
    (whole,), deltas = create(**options).choices, [it.choices[0].delta for it in create(stream=True, **options)]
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
        monkeypatch.setattr(TaggedReply, "content_span", Reply.content_span)
        assert chat(server, stop=".") == ("a", "", ".")


def test_in_channels_a_stop_string_applies_to_the_final_one():
    thought = "<|channel|>analysis<|message|>a.<|end|><|start|>assistant<|channel|>final<|message|>"
    for length in range(len("<|"), len(thought) + 3):
        text = f"{thought}b."[:length]
        assert text[slice(*ChannelReply(()).content_span(text))] == text[len(thought) :]


def test_a_reply_is_what_its_tokens_decode_to_by_themselves(server):
    """SentencePiece's first word has a space, which is not part of the text."""
    tokenizer = server.llm.get_tokenizer()
    with server.saying(ids := tokenizer.encode("a tea", add_special_tokens=False)):
        assert chat(server)[1] == tokenizer.decode(ids) == "a tea"


@pytest.mark.parametrize("end", [[], ["<|im_end|>"] * 15, ["\N{REPLACEMENT CHARACTER}" * 15], ["🌍" * 5]], ids=len)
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
