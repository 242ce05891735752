"""How a request samples and when it stops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphsafe.errors import InputError, brief, require_flag, require_integer, require_number

MAX_LOGPROBS = 20
MAX_COMPLETIONS = 4096
GREEDY_BELOW = 1e-5
# What an unset option means when the checkpoint does not set it either.
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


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
        ):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, require_integer(name, count, least, most))
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"):
            require_flag(name, getattr(self, name))
        self.stop = _listed("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"stop must hold strings that are not empty, not {brief(self.stop)}")
        ids = _listed("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [require_integer("each of stop_token_ids", token, 0) for token in ids]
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
            raise InputError(f"{name} has token id {highest}, outside the vocabulary of {vocab_size}")
    if list((params.logit_bias or {}).values()).count(-float("inf")) == vocab_size:
        raise InputError("logit_bias bans every token")
    return params


def _listed(name: str, values: object) -> list[Any]:
    if values is not None and (not isinstance(values, Iterable) or isinstance(values, (str, bytes))):
        raise InputError(f"{name} must be a list, not {brief(values)}")
    return [] if values is None else list(values)


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, not {brief(bias)}")
    checked = {}
    for token, value in bias.items():
        number = int(token) if isinstance(token, str) and token.isdecimal() else token  # As JSON spells them.
        number = require_integer("each token id in logit_bias", number, 0)
        checked[number] = require_number(f"logit_bias[{number}]", value, -float("inf"), 1e9)
    return checked
