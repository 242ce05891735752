"""How a request samples and when it stops."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from graphsafe.errors import (
    InputError,
    blaming,
    brief,
    first_line,
    require_flag,
    require_integer,
    require_number,
)

MAX_LOGPROBS = 20
MAX_TOP_TOKENS = 1024
MAX_COMPLETIONS = 4096
MAX_GRAMMAR_CHARACTERS = 1 << 20
GREEDY_BELOW = 1e-5
NO_SEED = -1  # As in vLLM and llama.cpp.
# What an unset option means when the checkpoint does not set it either.
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class Constraint(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar"]
    text: str


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the output must match. Exactly one is given, and it is read once, here."""

    json: Any = None  # A JSON Schema as a dict or as text, or a pydantic model.
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # In Lark's notation, or in GBNF.

    def __post_init__(self) -> None:
        with blaming("structured_outputs"):
            if len(self._constraint.text) > MAX_GRAMMAR_CHARACTERS:
                raise InputError(
                    f"a schema or grammar may have {MAX_GRAMMAR_CHARACTERS:,} characters at most"
                )

    @cached_property
    def _constraint(self) -> Constraint:
        given = [name for name, value in vars(self).items() if value is not None and value is not False]
        if len(given) != 1:
            raise InputError(f"structured_outputs takes exactly one of {', '.join(vars(self))}")
        if self.json_object is not None and require_flag("json_object", self.json_object):
            return Constraint("json", '{"type": "object"}')
        if given == ["json"]:
            return Constraint("json", _schema_text(self.json))
        if given == ["choice"]:
            choices = _listed("choice", self.choice)
            if not choices or not all(isinstance(it, str) for it in choices):
                raise InputError(f"choice must be a list of one or more strings, not {brief(self.choice)}")
            return Constraint("choice", json.dumps(choices))
        if not isinstance(text := getattr(self, given[0]), str):
            raise InputError(f"{given[0]} must be a string, not {brief(text)}")
        return Constraint("regex" if given == ["regex"] else "grammar", text)


@dataclass(kw_only=True)
class SamplingParams:
    """The options that default to None take the checkpoint's generation defaults, or else do nothing."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    stop: str | Sequence[str] | None = None
    stop_token_ids: Collection[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    logits_processors: Sequence[Callable[..., Any]] | None = None
    # For looped models.
    exit_threshold: float | None = None
    min_loops: int | None = None
    max_loops: int | None = None

    @property
    def constraint(self) -> Constraint | None:
        structure = _checked_structure(self.structured_outputs)
        return structure._constraint if structure else None

    def __post_init__(self) -> None:
        self.n = require_integer("n", self.n, 1, MAX_COMPLETIONS)
        for name, low, high, above_low in (
            ("temperature", 0, 1e6, False),
            ("top_p", 0, 1, True),
            ("min_p", 0, 1, False),
            ("repetition_penalty", 1e-6, 1e6, False),
            ("frequency_penalty", -2, 2, False),
            ("presence_penalty", -2, 2, False),
        ):
            if (number := getattr(self, name)) is not None or name not in NEUTRAL:
                setattr(self, name, require_number(name, number, low, high, above_low=above_low))
        for name, least, most in (
            ("top_k", -1, None),
            ("seed", -(2**63), 2**64 - 1),
            ("max_tokens", 1, None),
            ("logprobs", 0, MAX_LOGPROBS),
            ("prompt_logprobs", 0, MAX_LOGPROBS),
            ("min_loops", 1, None),
            ("max_loops", 1, None),
        ):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, require_integer(name, count, least, most))
        self.seed = None if self.seed == NO_SEED else self.seed
        if self.exit_threshold is not None:
            self.exit_threshold = require_number("exit_threshold", self.exit_threshold, 0, 1e6)
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"):
            require_flag(name, getattr(self, name))
        self.structured_outputs = _checked_structure(self.structured_outputs)
        self.logits_processors = _listed("logits_processors", self.logits_processors)
        if not all(map(callable, self.logits_processors)):
            raise InputError(f"logits_processors must hold functions, not {brief(self.logits_processors)}")
        self.stop = _listed("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(
                f"stop must hold strings that are not empty, not {brief(self.stop)}", field="stop"
            )
        ids = _listed("stop_token_ids", self.stop_token_ids)
        with blaming("stop_token_ids"):
            self.stop_token_ids = [require_integer("each of stop_token_ids", token, 0) for token in ids]
        with blaming("logit_bias"):
            self.logit_bias = None if self.logit_bias is None else _checked_bias(self.logit_bias)


def resolve(params: SamplingParams, defaults: Mapping[str, Any], vocab_size: int) -> SamplingParams:
    """A private copy with nothing left unset, checked again: the caller may have edited the original."""
    if not isinstance(params, SamplingParams):
        raise InputError(f"sampling parameters must be a SamplingParams, not {brief(params)}")
    unset = {
        name: defaults.get(name, value) for name, value in NEUTRAL.items() if getattr(params, name) is None
    }
    params = replace(params, **unset)
    for name in ("stop_token_ids", "logit_bias"):
        if (highest := max(getattr(params, name) or (), default=0)) >= vocab_size:
            raise InputError(
                f"{name} has token id {highest}, outside the vocabulary of {vocab_size}", field=name
            )
    if list((params.logit_bias or {}).values()).count(-float("inf")) == vocab_size:
        raise InputError("logit_bias bans every token", field="logit_bias")
    return params


def _listed(name: str, values: object) -> list[Any]:
    if values is not None and (not isinstance(values, Iterable) or isinstance(values, (str, bytes))):
        raise InputError(f"{name} must be a list, not {brief(values)}", field=name)
    return [] if values is None else list(values)


def _schema_text(schema: Any) -> str:
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(parsed, dict):
            return json.dumps(parsed, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the JSON schema is not valid JSON: {first_line(error)}") from None
    raise InputError(f"a JSON schema must be an object, not {brief(schema)}")


def _checked_structure(value: object) -> StructuredOutputsParams | None:
    if value is None or isinstance(value, StructuredOutputsParams):
        return value
    names = [it.name for it in fields(StructuredOutputsParams)]
    if not isinstance(value, Mapping) or not all(name in names for name in value):
        raise InputError(
            f"structured_outputs takes one of {', '.join(names)}, not {brief(value)}",
            field="structured_outputs",
        )
    return StructuredOutputsParams(**value)


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not {brief(bias)}")
    checked = {}
    for token, value in bias.items():
        spelled = isinstance(token, str) and token.isdecimal() and len(token) < 20  # As JSON's keys are.
        number = require_integer("each token id in logit_bias", int(token) if spelled else token, 0)
        amount = require_number(f"logit_bias[{number}]", value, -float("inf"), 1e9)
        checked[number] = amount if amount > -1e30 else -float("inf")  # As it would be on the device.
    return checked
