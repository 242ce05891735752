"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in the shapes that vLLM gave them."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphsafe.engine.prompts import checked_ids
from graphsafe.errors import InputError, blaming
from graphsafe.server.bodies import DetokenizeBody, TokenizeBody
from graphsafe.server.settings import LEAST_TOKENIZE_LIMIT

if TYPE_CHECKING:
    from graphsafe.engine.requests import Reception
    from graphsafe.engine.tokenizer import Tokenizer


def with_room(reception: Reception) -> Reception:
    """For counting the tokens of a text that is too long for the model."""
    return replace(reception, max_length=_limit(reception) + 1)


def tokenize(body: TokenizeBody, reception: Reception) -> list[int]:
    with blaming("prompt"):
        special = body.add_special_tokens is not False
        tokens = _tokenizer(reception).encode(body.prompt, _limit(reception), add_special_tokens=special)
        return _within_limit(tokens, reception)


def detokenize(body: DetokenizeBody, reception: Reception) -> dict[str, Any]:
    tokenizer = _tokenizer(reception)
    size = max(reception.vocab_size, len(tokenizer.backend))
    with blaming("tokens"):
        return {"prompt": tokenizer.decode(checked_ids(_within_limit(body.tokens, reception), size))}


def tokenizer_info(reception: Reception) -> dict[str, Any]:
    names = ("bos_token", "eos_token", "pad_token", "chat_template")
    return {name: getattr(_tokenizer(reception).backend, name) for name in names}


def _tokenizer(reception: Reception) -> Tokenizer:
    if reception.tokenizer is None:
        raise InputError("this model has no tokenizer")
    return reception.tokenizer


def _limit(reception: Reception) -> int:
    return max(LEAST_TOKENIZE_LIMIT, reception.max_length)


def _within_limit(tokens: list[int], reception: Reception) -> list[int]:
    if len(tokens) > _limit(reception):
        raise InputError(f"it has more than {_limit(reception):,} tokens")
    return tokens
