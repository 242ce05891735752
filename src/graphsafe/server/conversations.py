"""From OpenAI's messages and tools to what a chat template expects."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from graphsafe.engine.tokenizer import Tokenizer
from graphsafe.errors import InputError, blaming, brief, require_choice
from graphsafe.server.bodies import shaped
from graphsafe.server.replies import CALL, CALL_END, CHANNEL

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
    if reserved := sorted(_reserved_variables(tokenizer.backend.__class__).intersection(options or ())):
        raise InputError(f"chat_template_kwargs may not set {reserved[0]}", field="chat_template_kwargs")
    options, template = dict(options or {}), str(tokenizer.backend.chat_template)
    if options.get("continue_final_message"):
        options.setdefault("add_generation_prompt", False)
    turns = [_turn(message, f"messages[{index}]", template) for index, message in enumerate(messages)]
    if "tool_call" not in template:
        turns = [_with_calls_in_text(turn) for turn in turns]
    elif "tool_calls[0]" in template:  # Llama's refuses a second call, and gpt-oss's drops it.
        turns = _with_one_call_a_turn(turns)
    if CHANNEL in template:  # gpt-oss's drops all but the first.
        turns = _with_one_instruction(turns)
    if tools and "tools" in template:
        options["tools"] = [_described(tool) for tool in tools]
    elif tools:
        turns = _with_tools_in_text(turns, tools)
    return {"messages": turns, "chat_template_kwargs": options}


def prompt_or_conversation(
    tokenizer: Tokenizer | None, prompt: object, messages: list[dict[str, Any]] | None, *rest: Any
) -> Any:
    if (prompt is None) == (messages is None):
        raise InputError("give either prompt or messages", field="prompt")
    return prompt if messages is None else conversation(tokenizer, messages, *rest)


@cache
def _reserved_variables(tokenizer: Any) -> set[str]:
    """These are arguments of transformers, and one of them is a template: a program."""
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters
    return {"messages", *arguments}.difference(_OPEN_ARGUMENTS)


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    """Some templates fail without a description, or on a null."""
    function = {name: value for name, value in tool["function"].items() if value is not None}
    return {**tool, "function": {**function, "description": function.get("description", "")}}


def _with_one_call_a_turn(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each of a turn's several calls becomes a turn of its own, followed by its result."""
    result, pending = [], turns[::-1]
    while pending:
        turn, answers = pending.pop(), []
        while len(turn.get("tool_calls", ())) > 1 and pending and pending[-1]["role"] in ("tool", "ipython"):
            answers.append(pending.pop())
        if not answers:
            result.append(turn)
            continue
        order = {str(call.get("id")): index for index, call in enumerate(turn["tool_calls"])}
        answers.sort(key=lambda it: order.get(str(it.get("tool_call_id")), 0))
        for index, call in enumerate(turn["tool_calls"]):
            own = {**turn, "tool_calls": [call], "content": "" if index else turn["content"]}
            result += [own, *answers[index : index + 1]]
    return result


def _with_one_instruction(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    texts = [turn["content"] for turn in turns if turn["role"] in ("system", "developer")]
    others = [turn for turn in turns if turn["role"] not in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others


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
