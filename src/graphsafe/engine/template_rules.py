"""What a chat template accepts and keeps, found by rendering small conversations through it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

Turn = dict[str, Any]
Render = Callable[[list[Turn], list[dict[str, Any]] | None], str]
_MARK = "zqmarkq"
_SHORT_ID, _LONG_ID = "abcdefghi", "call_0123456789abcdef01234567"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "string", "description": "d"}},
    "required": ["a"],
}


def _said(role: str, content: str = "text") -> Turn:
    return {"role": role, "content": content}


def _tool(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": name, "parameters": _PARAMETERS}}


class TemplateRules:
    """A template may refuse what it does not know, or drop it without a word. Neither is keeping it."""

    def __init__(self, text: str, render: Render) -> None:
        self._text, self._render = text, render
        self._roles: dict[str, bool] = {}

    @cached_property
    def can_be_probed(self) -> bool:
        """False for one that needs some particular conversation. It is given the messages as they are."""
        return self._keeps([_said("user", _MARK)]) or self._keeps([_said("system"), _said("user", _MARK)])

    @cached_property
    def has_system(self) -> bool:
        return self._keeps([_said("system", _MARK), _said("user")])

    @cached_property
    def has_developer(self) -> bool:
        """Some write out any role that they are given, though their model knows only a few."""
        return "developer" in self._text and self._keeps([_said("developer", _MARK), _said("user")])

    @cached_property
    def has_later_system(self) -> bool:
        """Some keep only the first, and some only the last."""
        between = [_said("user"), _said("assistant")]
        return all(
            self._keeps([_said("system", first), *between, _said("system", second), _said("user")])
            for first, second in ((_MARK, "text"), ("text", _MARK))
        )

    @cached_property
    def has_opening_reply(self) -> bool:
        return self._keeps([_said("assistant"), _said("user", _MARK)])

    @cached_property
    def has_empty_reply(self) -> bool:
        return self._keeps([_said("user"), _said("assistant", ""), _said("user", _MARK)])

    @cached_property
    def needs_parameters(self) -> bool:
        try:
            self._render(
                [_said("user")], [{"type": "function", "function": {"name": "f", "description": ""}}]
            )
        except Exception:  # A template is a program, and may raise anything.
            return True
        return False

    @cached_property
    def keeps_system_after_results(self) -> bool:
        """Mistral's writes it into the last message, and only if that is the user's."""
        return self._keeps([_said("system", _MARK), *self._loop()], tools=True)

    @cached_property
    def must_alternate(self) -> bool:
        return not self._keeps([_said("user", _MARK), _said("user")])

    @cached_property
    def has_user_after_results(self) -> bool:
        """Mistral's wants an answer between them."""
        loop = self._loop(as_text=self.takes_arguments_as_text)
        return self._keeps([*loop, _said("user", _MARK)], tools=True)

    @cached_property
    def has_tools(self) -> bool:
        return self._keeps([_said("user")], tools=True, name=_MARK)

    @cached_property
    def has_calls(self) -> bool:
        return self._keeps(self._loop(names=[_MARK], as_text=self.takes_arguments_as_text), tools=True)

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        kept = (self._keeps(self._loop(names=[_MARK], as_text=it), tools=True) for it in (False, True))
        return [*kept] == [False, True]

    @cached_property
    def has_several_calls(self) -> bool:
        return self._keeps(
            self._loop(names=["first", _MARK], as_text=self.takes_arguments_as_text), tools=True
        )

    @cached_property
    def has_results(self) -> bool:
        return self._keeps(self._loop(result=_MARK, as_text=self.takes_arguments_as_text), tools=True)

    @cached_property
    def needs_short_ids(self) -> bool:
        loop = self._loop(call_id=_LONG_ID, result=_MARK, as_text=self.takes_arguments_as_text)
        return self.has_results and not self._keeps(loop, tools=True)

    @cached_property
    def reasoning_field(self) -> str | None:
        """Where it looks for the reasoning that led to a call."""
        return next((it for it in REASONING_FIELDS if self._keeps_reasoning({it: _MARK})), None)

    @cached_property
    def has_reasoning_beside_content(self) -> bool:
        user, call, result = self._loop(result=_MARK, as_text=self.takes_arguments_as_text)
        if self.reasoning_field:
            return self._keeps_reasoning({self.reasoning_field: _MARK, "content": "text"})
        both = {**call, "reasoning_content": "text", "content": "text"}  # It may refuse what it never shows.
        return not self.has_results or self._keeps([user, both, result], tools=True)

    def has_role(self, role: str) -> bool:
        if role not in self._roles and len(self._roles) < 64:
            places = (
                [_said(role, _MARK), _said("user")],
                [_said("user"), _said("assistant"), _said(role, _MARK)],
            )
            self._roles[role] = any(map(self._keeps, places))
        return self._roles.get(role, False)

    def _keeps_reasoning(self, fields: dict[str, str]) -> bool:
        user, call, result = self._loop(as_text=self.takes_arguments_as_text)
        return self._keeps([user, {**call, **fields}, result], tools=True)

    @staticmethod
    def _loop(
        *,
        names: list[str] | None = None,
        result: str = "result",
        call_id: str = _SHORT_ID,
        as_text: bool = False,
    ) -> list[Turn]:
        arguments = '{"a": "b"}' if as_text else {"a": "b"}
        calls = [
            {
                "id": f"{call_id[:-1]}{at}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for at, name in enumerate(names or ["first"])
        ]
        results = [{**_said("tool", result), "tool_call_id": it["id"]} for it in calls]
        return [_said("user"), {**_said("assistant", ""), "tool_calls": calls}, *results]

    def _keeps(self, turns: list[Turn], *, tools: bool = False, name: str = "first") -> bool:
        """Some fail on any conversation that has no tools, as Hermes's template for them does."""
        for offered in ([_tool(name)],) if tools else (None, [_tool(name)]):
            with suppress(Exception):  # A template is a program, and may raise anything.
                return _MARK in self._render(turns, offered)
        return False
