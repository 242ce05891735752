"""From OpenAI's messages and tools to what a chat template expects."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from graphsafe.engine.grammar_text import JSON_LAYOUT
from graphsafe.engine.params import StructuredOutputsParams
from graphsafe.engine.tokenizer import Tokenizer
from graphsafe.errors import InputError, blaming, brief, require_choice
from graphsafe.server.bodies import Function, shaped
from graphsafe.server.replies import CALL, CALL_END

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OPEN_ARGUMENTS = ("add_generation_prompt", "continue_final_message", "documents")


class _PastFunction(Struct):
    name: str
    arguments: Any = None


class _PastCall(Struct):
    function: _PastFunction


def conversation(
    tokenizer: Tokenizer | None,
    messages: list[dict[str, Any]],
    options: Mapping[str, Any] | None,
    tools: list[dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """A prompt for the engine. `options` are the request's variables for the template."""
    if tokenizer is None:
        raise InputError("this model has no tokenizer, so it takes only token ids", field="messages")
    # These are arguments of transformers, and one of them is a template: a program.
    arguments = {"self", "messages", *inspect.signature(tokenizer.backend.apply_chat_template).parameters}
    if reserved := sorted(arguments.intersection(options or ()).difference(_OPEN_ARGUMENTS)):
        raise InputError(f"chat_template_kwargs may not set {reserved[0]}", field="chat_template_kwargs")
    options, template = dict(options or {}), str(tokenizer.backend.chat_template)
    if options.get("continue_final_message"):
        options.setdefault("add_generation_prompt", False)
    turns = [_turn(message, f"messages[{index}]", template) for index, message in enumerate(messages)]
    if "tool_call" not in template:
        turns = [_with_calls_in_text(turn) for turn in turns]
    if tools and "tools" in template:
        options["tools"] = tools
    elif tools:
        turns = _with_tools_in_text(turns, tools)
    return {"messages": turns, "chat_template_kwargs": options}


def forced_call(functions: list[Function]) -> StructuredOutputsParams:
    """One call of one of these, as bare JSON. Each schema stays a root, so that its references hold."""
    rules = []
    for index, function in enumerate(functions):
        opening = json.dumps(f'{{"name": {json.dumps(function.name)}, "arguments": ')
        schema = function.parameters or {"properties": {}, "additionalProperties": False}
        whole = json.dumps({"type": "object", **schema, "x-guidance": JSON_LAYOUT})
        rules += [f'call_{index}: {opening} arguments_{index} "}}"', f"arguments_{index}: %json {whole}"]
    start = "start: " + " | ".join(f"call_{index}" for index in range(len(functions)))
    return StructuredOutputsParams(grammar="\n".join([start, *rules]))


def _turn(message: dict[str, Any], place: str, template: str) -> dict[str, Any]:
    role = require_choice(f"{place}.role", message.get("role"), _ROLES)
    turn = {name: value for name, value in message.items() if value is not None}
    turn["role"] = "system" if role == "developer" and role not in template else role
    with blaming(f"{place}.content"):
        turn["content"] = _text_of(turn.get("content", "" if role == "assistant" else None))
    if "reasoning" in turn:
        turn.setdefault("reasoning_content", turn["reasoning"])
    if calls := turn.pop("tool_calls", None):  # Templates ask whether the field exists.
        past = shaped(calls, list[_PastCall], within=f"{place}.tool_calls")
        turn["tool_calls"] = [
            {**call, "function": {"name": it.function.name, "arguments": _arguments(it.function.arguments)}}
            for call, it in zip(calls, past, strict=True)
        ]
    return turn


def _text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"it must be text or a list of text parts, not {brief(content)}")
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            kind = part.get("type", part) if isinstance(part, dict) else part
            raise InputError(f"only parts with text are supported, not {brief(kind)}")
    return "\n".join(part["text"] for part in content)


def _arguments(value: object) -> object:
    """Clients send them as JSON text, and templates encode them again."""
    if isinstance(value, str) and value:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value or {}


def _with_calls_in_text(turn: dict[str, Any]) -> dict[str, Any]:
    calls = [json.dumps(it["function"], ensure_ascii=False) for it in turn.get("tool_calls", ())]
    lines = [turn["content"], *(f"{CALL}\n{call}\n{CALL_END}" for call in calls)]
    return {**turn, "content": "\n".join(filter(None, lines))}


def _with_tools_in_text(turns: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = '{"name": "...", "arguments": {...}}'
    offer = f"You can call these functions:\n{listed}\nTo call one, write {CALL}{example}{CALL_END}"
    if turns[0]["role"] == "system":
        return [{**turns[0], "content": f"{turns[0]['content']}\n\n{offer}"}, *turns[1:]]
    return [{"role": "system", "content": offer}, *turns]
