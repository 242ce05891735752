"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in the shapes that vLLM gave them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphsafe.engine.prompts import checked_ids
from graphsafe.errors import InputError, blaming
from graphsafe.server.bodies import DetokenizeBody, TokenizeBody, Tool, shaped
from graphsafe.server.conversations import prompt_or_conversation
from graphsafe.server.settings import LEAST_TOKENIZE_LIMIT

if TYPE_CHECKING:
    from graphsafe.engine.requests import Reception
    from graphsafe.engine.tokenizer import Tokenizer


def tokenize(body: TokenizeBody, reception: Reception) -> dict[str, Any]:
    tokenizer, options = _tokenizer(reception), dict(body.chat_template_kwargs or {})
    shaped(body.tools or [], list[Tool], within="tools")
    if body.add_generation_prompt is not None:
        options["add_generation_prompt"] = body.add_generation_prompt
    text = prompt = prompt_or_conversation(tokenizer, body.prompt, body.messages, options, body.tools)
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    with blaming("prompt" if body.messages is None else "messages"):
        if body.messages is not None:
            text = tokenizer.render_chat(prompt["messages"], prompt["chat_template_kwargs"])
        tokens = _within_limit(
            tokenizer.encode(text, _limit(reception), add_special_tokens=special), reception
        )
    return {"count": len(tokens), "max_model_len": reception.max_length, "tokens": tokens}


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
