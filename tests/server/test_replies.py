import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphsafe.server.replies import ChannelReply, TaggedReply

CALL = '{"name": "f", "arguments": {"a": 1}}'
PARSED = ("f", '{"a": 1}')


def read(reply, pieces):
    parts = [reply.feed(piece, final=False) for piece in pieces] + [reply.feed("", final=True)]
    calls = [call for it in parts for call in it.calls]
    return "".join(it.reasoning for it in parts), "".join(it.content for it in parts), calls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  plain <b> text \n", None),
        ("<tool_call>not JSON</tool_call>", None),
        ('<tool_call>{"name": "f", "argum', None),
        ('{"name": "g", "parameters": {}}', None),
        ('{"name": "f", "parameters": [1]}', None),
        ('{"name": "f", "description": "a function"}', None),
        ('<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>', None),
        ("{" + '"a": [' * 5000, None),
        ("<think>never ends", ("never ends", "", [])),
        (f"<think>{CALL}</think>a <think> b", (CALL, "a <think> b", [])),
        (f"<tool_call>{CALL}", ("", "", [PARSED])),
        (f"<|python_tag|>{CALL}; {CALL}", ("", "", [PARSED] * 2)),
        ('See <function=f>{"a": 1}</function>', ("", "See", [PARSED])),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', ("", "", [PARSED])),
        ('<tool_call>{"name": "f"}</tool_call>\nDone', ("", "Done", [("f", "{}")])),
        (
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
            ("", "", [("f", '{"a": "</tool_call>"}')]),
        ),
    ],
    ids=lambda it: str(it)[:30],
)
def test_a_tagged_reply(text, expected):
    assert read(TaggedReply({"f"}, thinking=False), [text]) == (expected or ("", text, []))


def test_a_malformed_call_does_not_hold_back_what_follows():
    text = "<tool_call>x</tool_call>" * 1500 + "More"
    assert TaggedReply({"f"}, thinking=False).feed(text, final=False).content == text


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>", "<|python_tag|>"),
    *("<|channel|>analysis", "<|channel|>final", " to=functions.f", "<|message|>", "<|end|>"),
    *(CALL, '"', "\\", "{}", "{", "<", " ", "\n", "word", ";"),
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10), st.integers(1, 9), st.booleans(), st.booleans())
def test_the_pieces_of_a_stream_add_up_to_the_whole(fragments, size, tools, thinking):
    text = "".join(fragments)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    for new in (lambda: TaggedReply({"f"} if tools else (), thinking=thinking), lambda: ChannelReply({"f"})):
        whole = new().feed(text, final=True)
        assert read(new(), pieces) == (whole.reasoning, whole.content, whole.calls)
