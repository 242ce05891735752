"""From messages and tools in OpenAI's form to what one chat template accepts and keeps."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from graphsafe.engine.markup import CALL, CALL_END
from graphsafe.engine.template_rules import REASONING_FIELDS, TemplateRules, Turn
from graphsafe.errors import InputError, blaming, brief

Tools = list[dict[str, Any]]
INSTRUCTIONS, RESULTS = ("system", "developer"), ("tool", "ipython")
_SHORT_ID_LENGTH, _FILLER = 9, "..."


def read_turns(messages: object) -> list[Turn]:
    """Checked, with text for content and objects for the arguments of calls."""
    if not isinstance(messages, (list, tuple)) or not messages:
        raise InputError(f"messages must be a list that is not empty, not {brief(messages)}")
    return [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]


def read_tools(tools: Any) -> Tools:
    """Some templates fail without a description, or on a null."""
    if not isinstance(tools, (list, tuple)):
        raise InputError(f"tools must be a list, not {brief(tools)}", field="tools")
    described = []
    for tool in tools:
        if callable(tool):
            from transformers.utils import get_json_schema

            tool = get_json_schema(tool)
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise InputError(f"each tool needs a function with a name, unlike {brief(tool)}", field="tools")
        if function is not tool:
            function = {name: value for name, value in function.items() if value is not None}
            tool = {**tool, "function": {**function, "description": function.get("description", "")}}
        described.append(tool)
    return described


def fitted(turns: list[Turn], tools: Tools, rules: TemplateRules) -> tuple[list[Turn], Tools]:
    """No message is dropped. What the template takes as it is stays as it is."""
    if not rules.can_be_probed:
        return turns, tools
    for role in {turn["role"] for turn in turns}.difference(("user", "assistant", *INSTRUCTIONS, *RESULTS)):
        if not rules.has_role(role):
            raise InputError(f"the chat template has no role {brief(role)}", field="messages")
    if tools and not rules.has_tools:
        turns, tools = _with_tools_in_text(turns, tools), []
    elif tools and rules.needs_parameters:
        tools = [*map(_with_parameters, tools)]
    if any("tool_calls" in turn or turn["role"] in RESULTS for turn in turns):
        turns = _with_fitted_calls(turns, rules)
    turns = _with_fitted_instructions(turns, rules)
    return _with_gaps_filled(_alternating(turns) if rules.must_alternate else turns, rules), tools


def _turn(message: object, place: str) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(
            f"each message needs a role and content, unlike {brief(message)}", field=f"{place}.role"
        )
    turn = {name: value for name, value in message.items() if value is not None}
    with blaming(f"{place}.content"):
        turn["content"] = _text_of(turn.get("content", "" if turn["role"] == "assistant" else None))
    if "reasoning" in turn and not turn.get("reasoning_content"):
        turn["reasoning_content"] = turn["reasoning"]
    if not isinstance(turn.get("reasoning_content", ""), str):
        raise InputError("a message's reasoning must be text", field=f"{place}.reasoning")
    if calls := turn.pop("tool_calls", None):  # Templates ask whether the field exists.
        if not isinstance(calls, (list, tuple)):
            raise InputError(f"tool_calls must be a list, not {brief(calls)}", field=f"{place}.tool_calls")
        turn["tool_calls"] = [_call(it, f"{place}.tool_calls[{at}]") for at, it in enumerate(calls)]
    return turn


def _text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"a message's content must be text or a list of text parts, not {brief(content)}")
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type", part) if isinstance(part, Mapping) else part
            raise InputError(f"only parts with text are supported in a message's content, not {brief(kind)}")
    return "\n".join(part["text"] for part in content)


def _call(call: Any, place: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(
            f"each tool call needs a function with a name, unlike {brief(call)}", field=f"{place}.function"
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # Clients send them as JSON text, and templates encode them again.
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            arguments = msgspec.json.decode(arguments)
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def _with_fitted_calls(turns: list[Turn], rules: TemplateRules) -> list[Turn]:
    if not rules.has_calls:
        turns = [*map(_with_calls_in_text, turns)]
    else:
        turns = [_with_fitted_reasoning(it, rules) if "tool_calls" in it else it for it in turns]
        turns = turns if rules.has_several_calls else _with_one_call_a_turn(turns)
        turns = [*map(_with_arguments_as_text, turns)] if rules.takes_arguments_as_text else turns
    if rules.needs_short_ids:
        turns = [*map(_with_short_ids, turns)]
    return [_as_result(it, rules) if it["role"] in RESULTS else it for it in turns]


def _as_result(turn: Turn, rules: TemplateRules) -> Turn:
    if not rules.has_results:
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    return turn if turn["role"] == "tool" or rules.has_role(turn["role"]) else {**turn, "role": "tool"}


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    none = {"parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": {**none, **tool["function"]}} if "function" in tool else tool


def _with_gaps_filled(turns: list[Turn], rules: TemplateRules) -> list[Turn]:
    """For a template that refuses a greeting, a user who interrupts a tool loop, or an empty reply."""
    filled: list[Turn] = []
    for at, turn in enumerate(turns):
        role, is_last = turn["role"], at == len(turns) - 1
        if role == "assistant":
            if all(it["role"] in INSTRUCTIONS for it in filled) and not rules.has_opening_reply:
                filled.append({"role": "user", "content": _FILLER})
            if not (turn["content"] or "tool_calls" in turn or is_last or rules.has_empty_reply):
                turn = {**turn, "content": _FILLER}
        elif role == "user" and at and filled[-1]["role"] in RESULTS and not rules.has_user_after_results:
            filled.append({"role": "assistant", "content": _FILLER})
        filled.append(turn)
    return filled


def _with_fitted_reasoning(turn: Turn, rules: TemplateRules) -> Turn:
    field, reasoning = rules.reasoning_field, turn.get("reasoning_content") or turn.get("thinking")
    if not reasoning:
        return turn
    if rules.has_reasoning_beside_content or not turn["content"]:
        return {**turn, field: reasoning} if field else turn
    rest = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
    return {**rest, field: f"{reasoning}\n\n{turn['content']}", "content": ""} if field else rest


def _with_calls_in_text(turn: Turn) -> Turn:
    calls = [json.dumps(it["function"], ensure_ascii=False) for it in turn.get("tool_calls", ())]
    lines = [turn["content"], *(f"{CALL}\n{call}\n{CALL_END}" for call in calls)]
    rest = {name: value for name, value in turn.items() if name != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, lines))}


def _with_arguments_as_text(turn: Turn) -> Turn:
    def spelled(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [{**it, "function": spelled(it["function"])} for it in turn.get("tool_calls", ())]
    return {**turn, "tool_calls": calls} if calls else turn


def _with_short_ids(turn: Turn) -> Turn:
    """The same id always gives the same one, so the prefix cache still hits."""

    def short(given: object) -> str:
        fits = isinstance(given, str) and len(given) == _SHORT_ID_LENGTH and given.isalnum()
        return str(given) if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:_SHORT_ID_LENGTH]

    if "tool_calls" in turn:
        return {**turn, "tool_calls": [{**it, "id": short(it.get("id"))} for it in turn["tool_calls"]]}
    return {**turn, "tool_call_id": short(turn.get("tool_call_id"))} if turn["role"] in RESULTS else turn


def _with_one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each of a turn's several calls becomes a turn of its own, followed by its result."""
    result, pending = [], turns[::-1]
    while pending:
        turn, answers = pending.pop(), []
        if len(turn.get("tool_calls", ())) < 2:
            result.append(turn)
            continue
        while pending and pending[-1]["role"] in RESULTS:
            answers.append(pending.pop())
        order = {str(call.get("id")): index for index, call in enumerate(turn["tool_calls"])}
        answers.sort(key=lambda it: order.get(str(it.get("tool_call_id")), 0))
        for index, call in enumerate(turn["tool_calls"]):
            own = {"role": turn["role"], "content": ""} if index else turn
            result += [{**own, "tool_calls": [call]}, *answers[index : index + 1]]
        result += answers[len(turn["tool_calls"]) :]
    return result


def _with_tools_in_text(turns: list[Turn], tools: Tools) -> list[Turn]:
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    example = '{"name": "...", "arguments": {...}}'
    offer = f"You can call these functions:\n{listed}\nTo call one, write {CALL}{example}{CALL_END}"
    if turns[0]["role"] in INSTRUCTIONS:
        return [{**turns[0], "content": f"{turns[0]['content']}\n\n{offer}"}, *turns[1:]]
    return [{"role": "system", "content": offer}, *turns]


def _with_fitted_instructions(turns: list[Turn], rules: TemplateRules) -> list[Turn]:
    if not any(turn["role"] in INSTRUCTIONS for turn in turns):
        return turns
    if not rules.has_developer:
        turns = [{**it, "role": "system"} if it["role"] == "developer" else it for it in turns]
    text = "\n\n".join(turn["content"] for turn in turns if turn["role"] in INSTRUCTIONS)
    others = [turn for turn in turns if turn["role"] not in INSTRUCTIONS]
    ends_in_result = bool(others) and others[-1]["role"] in RESULTS
    if not rules.has_system or (ends_in_result and not rules.keeps_system_after_results):
        users = [at for at, turn in enumerate(others) if turn["role"] == "user"]
        if not users:
            return [{"role": "user", "content": text}, *others]
        at = users[-1] if rules.has_system else users[0]  # Where the template itself would have put it.
        return [
            *others[:at],
            {**others[at], "content": f"{text}\n\n{others[at]['content']}"},
            *others[at + 1 :],
        ]
    if any(turn["role"] in INSTRUCTIONS for turn in turns[1:]) and not rules.has_later_system:
        return [{"role": "system", "content": text}, *others]
    return turns


def _alternating(turns: list[Turn]) -> list[Turn]:
    """Neighbours of one role become one turn. Results do not count in any template's rule."""
    merged: list[Turn] = []
    for turn in turns:
        last = merged[-1] if merged else {}
        if (
            last.get("role") == turn["role"]
            and turn["role"] in ("user", "assistant")
            and "tool_calls" not in last
        ):
            merged[-1] = {
                **last,
                **turn,
                "content": "\n\n".join(filter(None, (last["content"], turn["content"]))),
            }
        else:
            merged.append(turn)
    return merged
