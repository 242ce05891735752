"""The shapes of requests, and their decoding. `fields.py` deals with those that are not named here."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from graphsafe.engine.params import MAX_LOGPROBS
from graphsafe.errors import InputError
from graphsafe.server.settings import (
    MAX_BIASES,
    MAX_BRACKETS,
    MAX_MESSAGES,
    MAX_N,
    MAX_NESTING,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
    MAX_TOOLS,
)

Shape = TypeVar("Shape")
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Schema = dict[str, Any]
Messages = Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]  # Templates get them as they came.


class JsonSchema(Struct, forbid_unknown_fields=True):
    schema: Schema | None = None
    name: Any = None
    description: Any = None
    strict: Any = None  # Every schema is enforced.


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Any = None  # llama.cpp has it here. It is refused with advice.


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]
    parameters: Schema | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Body(Struct, kw_only=True):
    model: str | None = None
    # Each of these partitions the prefix cache.
    cache_salt: str | None = None
    user: Any = None
    safety_identifier: str | None = None


class SamplingBody(Body, kw_only=True):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Meta(max_length=MAX_BIASES)] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    exit_threshold: float | None = None
    min_loops: int | None = None
    max_loops: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None


class GenerationBody(SamplingBody, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_N)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    add_special_tokens: bool | None = None


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    max_tokens: int | None = 16
    echo: bool | None = None
    logprobs: TopCount | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ProgramBody(SamplingBody, kw_only=True):
    """Every other field is one of the program's options."""

    prompt: str | list[int] | None = None
    messages: Messages | None = None
    max_tokens: int | None = 256
    chat_template_kwargs: dict[str, Any] | None = None


class TokenizeBody(Body, kw_only=True):
    """One with messages is a `ChatBody`."""

    prompt: str
    add_generation_prompt: bool | None = (
        None  # Clients send it with both kinds, and a text has no use for it.
    )
    add_special_tokens: bool | None = None


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def parse(data: bytes) -> dict[str, Any]:
    too_deep = InputError(f"the body is nested more than {MAX_NESTING} levels deep")
    if (brackets := data.count(b"[") + data.count(b"{")) > MAX_BRACKETS:
        raise InputError(f"the body is too large or too deeply nested: it has over {MAX_BRACKETS:,} brackets")
    try:
        encoding = json.detect_encoding(data)  # Windows' tools write a byte-order mark, or UTF-16.
        fields = msgspec.json.decode(data if encoding == "utf-8" else data.decode(encoding))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(fields, dict):
        raise InputError("the body must be a JSON object")
    if brackets > MAX_NESTING:
        for name, value in fields.items():
            if _nests_deeper(value, MAX_NESTING - 1):
                too_deep.field = name[:80]
                raise too_deep
    return fields


def shaped(value: object, shape: type[Shape], *, within: str = "") -> Shape:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rpartition(" - at `$")
        problem, path = (problem, path.rstrip("`")) if problem else (path, "")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
            problem, path = "it is required", f"{path}.{missing[1]}"
        if unknown := re.fullmatch(r"(?s)Object contains unknown field `(.*)`", problem):
            problem, path = "there is no such field", f"{path}.{unknown[1][:80]}"
        field = (within + path).lstrip(".").removesuffix("[...]")
        raise InputError(f"{field}: {problem[:200]}", field=field) from None


def _nests_deeper(value: object, levels: int) -> bool:
    level = [value]
    for _ in range(levels + 1):
        if not (containers := [it for it in level if type(it) is list or type(it) is dict]):
            return False
        level = [it for each in containers for it in (each.values() if type(each) is dict else each)]
    return True
