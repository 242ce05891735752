"""Splits a model's reply, as it comes, into reasoning, content and tool calls.

However the text is cut into pieces, the parts add up to the same. What looks like a call and is not one
stays content.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from graphsafe.engine.detokenizer import length_before_partial
from graphsafe.engine.markup import CALL, CALL_END, CHANNEL, MESSAGE, MESSAGE_ENDS, THINK, THINK_END

_PYTHON_TAG, _FUNCTION, _FUNCTION_END = "<|python_tag|>", "<function=", "</function>"


class Call(NamedTuple):
    name: str
    arguments: str  # JSON, as the model wrote it.


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class _Written(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    type: str = ""
    id: str = ""
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class Reply:
    """All is content. A subclass has states: each reads what it can of `_text`, and names the next."""

    def __init__(self) -> None:
        self._text, self._final, self._parts = "", False, Parts()
        self._state: Callable[[], object] = self._content

    def feed(self, text: str, *, final: bool) -> Parts:
        self._text, self._final, self._parts = self._text + text, final, Parts()
        while callable(following := self._state()):
            self._state = following
        return self._parts

    def _content(self) -> object:
        self._parts.content += self._take(len(self._text))
        return None

    def _take(self, count: int, skip: int = 0) -> str:
        taken, self._text = self._text[:count], self._text[count + skip :]
        return taken

    def _until(self, *markers: str) -> tuple[int, str]:
        """Where the first marker is, and which. With none, how much of the text can be no part of one."""
        if found := [(at, marker) for marker in markers if (at := self._text.find(marker)) >= 0]:
            return min(found)
        return len(self._text) if self._final else length_before_partial(self._text, markers), ""

    def _may_become(self, marker: str) -> bool:
        return not self._final and marker.startswith(self._text.lstrip())


class TaggedReply(Reply):
    """`<think>`, and calls as Hermes and Qwen write them (in tags) or as Llama does (bare JSON)."""

    def __init__(self, tools: Collection[str], *, thinking: bool) -> None:
        super().__init__()
        self._tools, self._thinking = tools, thinking
        self._searched, self._quoted = 0, False  # How far a call is read, and whether that is in a string.
        self._state = self._opening_thought if thinking else self._opening

    def _opening(self) -> object:
        if self._text.lstrip().startswith(THINK):
            self._text = self._text.partition(THINK)[2]
            return self._opening_thought
        return None if self._may_become(THINK) else self._opening_answer

    def _opening_thought(self) -> object:
        self._text = self._text.lstrip()
        return self._thought if self._text else None

    def _thought(self) -> object:
        at, marker = self._until(THINK_END)
        thought = self._text[:at].rstrip()
        self._parts.reasoning += self._take(len(thought), at - len(thought) + len(marker) if marker else 0)
        return self._after_tag if marker else None

    def _after_tag(self) -> object:
        self._text = self._text.lstrip()
        return self._opening_answer if self._text else None

    def _opening_answer(self) -> object:
        if not self._tools:
            return self._content
        if self._text.lstrip().startswith(("{", _PYTHON_TAG)):
            return self._bare_calls
        return None if self._may_become(_PYTHON_TAG) else self._answer

    def _bare_calls(self) -> object:
        if not self._final:
            return None
        calls = _calls_in(self._text.strip().removeprefix(_PYTHON_TAG))
        if not calls or any(call.name not in self._tools for call in calls):
            return self._answer
        self._parts.calls += calls
        return None

    def _answer(self) -> object:
        at, marker = self._until(CALL, _FUNCTION)
        kept = len(self._text[:at].rstrip()) if marker or not self._final else at
        self._parts.content += self._take(kept)
        return self._tagged_call if marker else None

    def _tagged_call(self) -> object:
        opener, closer = (
            (CALL, CALL_END) if self._text.lstrip().startswith(CALL) else (_FUNCTION, _FUNCTION_END)
        )
        start = self._text.index(opener) + len(opener)
        while (end := self._text.find(closer, start + self._searched)) >= 0:
            part = self._text[start + self._searched : end + len(closer)]
            self._quoted ^= re.sub(r"(?s)\\.", "", part).count('"') % 2 == 1
            self._searched += len(part)
            if not self._quoted:  # An argument may hold the closing tag.
                break
        if end < 0 and not self._final:
            return None
        inside = self._text[start : end if end >= 0 else None]  # A model may end without the tag.
        self._searched, self._quoted = 0, False
        if calls := _calls_in(inside) if opener == CALL else _named_call(*inside.partition(">")[::2]):
            self._parts.calls += calls
            self._take(start + len(inside), len(closer))
            return self._after_tag
        self._parts.content += self._take(start + len(inside))
        return self._answer


class ChannelReply(Reply):
    """gpt-oss writes several messages, each with a header that names its channel and its recipient."""

    def __init__(self, tools: Collection[str]) -> None:
        super().__init__()
        self._state, self._tools, self._heading = self._header, tools, ""

    def _header(self) -> object:
        at, marker = self._until(MESSAGE)
        if marker:
            self._heading = self._take(at, len(marker))
            return self._message
        return self._content if self._final and "<|" not in self._text else None

    def _message(self) -> object:
        at, marker = self._until(*MESSAGE_ENDS)
        recipient = re.search(r"to=(?:functions\.)?([\w.:/-]+)", self._heading)
        if recipient and not (marker or self._final):
            return None
        text = self._take(at, len(marker))
        if recipient and recipient[1] in self._tools and (calls := _named_call(recipient[1], text)):
            self._parts.calls += calls
        elif f"{CHANNEL}analysis" in self._heading:
            self._parts.reasoning += text
        else:
            self._parts.content += text
        return self._header if marker else None


def _calls_in(text: str) -> list[Call]:
    """If it is nothing but JSON calls, perhaps with semicolons between them."""
    calls: list[Call] = []
    text = text.strip()
    try:
        while text:
            end = json.JSONDecoder().raw_decode(text)[1]
            written = msgspec.json.decode(text[:end], type=_Written)
            arguments = bytes(written.arguments or written.parameters or b"{}").decode()
            if arguments.startswith('"'):  # Encoded twice.
                arguments = msgspec.json.decode(arguments)
            if not (call := _named_call(written.name, arguments)):
                return []
            calls, text = calls + call, text[end:].lstrip("; \r\n\t")
    except (ValueError, RecursionError):
        return []
    return calls


def _named_call(name: str, arguments: str) -> list[Call]:
    try:
        is_object = isinstance(msgspec.json.decode(arguments), dict)
    except (ValueError, RecursionError):
        return []
    return [Call(name, arguments.strip())] if name and is_object else []
