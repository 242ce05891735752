"""Checks a prompt in any of its forms, and turns it into token ids."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphsafe.engine.tokenizer import Draft, Tokenizer
from graphsafe.errors import InputError, TooLongError, brief

PROMPT_FIELDS = ("prompt", "prompt_token_ids", "messages")
_FORMS = 'a string, {"prompt_token_ids": [...]} or {"messages": [...]}'


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    opens_reply: bool = False  # It ends where a reply begins, whose text has no space before it.


def is_conversation(value: object) -> bool:
    return (
        isinstance(value, (list, tuple))
        and bool(value)
        and isinstance(value[0], Mapping)
        and "role" in value[0]
    )


def as_batch(prompts: Any) -> list[Any]:
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if (
        isinstance(prompts, (str, bytes, Mapping))
        or is_conversation(prompts)
        or not hasattr(prompts, "__iter__")
    ):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], numbers.Number) else prompts


def template_options(options: object) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise InputError(f"chat_template_kwargs must be a dict, not {brief(options)}")
    return options or {}


def read_prompt(prompt: object, tokenizer: Tokenizer | None, vocab_size: int, max_length: int) -> Prompt:
    fields = _fields(prompt)
    text, opens_reply = fields.get("prompt"), False
    if "prompt_token_ids" in fields:
        ids = fields["prompt_token_ids"]
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, (list, tuple, range)):
            raise InputError(f"prompt_token_ids must be a list of integers, not {brief(ids)}")
    elif tokenizer is None:
        raise InputError('this model has no tokenizer, so its prompts must be {"prompt_token_ids": [...]}')
    elif "messages" in fields:
        options = dict(template_options(fields.get("chat_template_kwargs")))
        # A template writes its own start token.
        special = options.pop("add_special_tokens", False)
        if not isinstance(special, bool):
            message = f"add_special_tokens must be true or false, not {brief(special)}"
            raise InputError(message, field="chat_template_kwargs")
        draft = tokenizer.render_chat(fields["messages"], options, max_length)
        text, ids = draft.text, tokenizer.encode(draft, max_length, add_special_tokens=special)
        opens_reply = options.get("add_generation_prompt", not options.get("continue_final_message"))
    elif isinstance(text, str):
        ids = tokenizer.encode(text, max_length, add_special_tokens=True) if text else []
    else:
        raise InputError(f"a prompt's text must be a string, not {brief(text)}")
    if not ids:
        raise InputError("the prompt is empty")
    require_length(len(ids), max_length, cut=bool(text))
    return Prompt(text, checked_ids(ids, vocab_size), bool(opens_reply))


def read_continuation(more: Any, tokenizer: Tokenizer | None, vocab_size: int, max_length: int) -> list[int]:
    if isinstance(more, (str, Draft)):
        if tokenizer is None:
            raise InputError("this model has no tokenizer, so it takes token ids and not text")
        return checked_ids(tokenizer.encode_continuation(more, max_length), vocab_size)
    ids = more.tolist() if hasattr(more, "tolist") else more
    if not isinstance(ids, (list, tuple, range)):
        raise InputError(f"a continuation must be text or a list of token ids, not {brief(more)}")
    return checked_ids(ids, vocab_size)


def chat_options(prompt: object) -> Mapping[str, Any] | None:
    """For the template, if the prompt is a conversation."""
    fields = _fields(prompt)
    return dict(template_options(fields.get("chat_template_kwargs"))) if "messages" in fields else None


def salt_of(prompt: object) -> str | None:
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if salt is not None and not isinstance(salt, str):
        raise InputError(f"cache_salt must be a string, not {brief(salt)}", field="cache_salt")
    return salt


def require_length(length: int, max_length: int, *, cut: bool = False) -> None:
    if length >= max_length:
        raise TooLongError(
            f"the prompt is too long: it has {length:,} tokens{' or more' if cut else ''}, and "
            f"max_model_len={max_length} must also leave room for one to be generated",
            field="prompt",
        )


def checked_ids(ids: Sequence[Any], vocab_size: int) -> list[int]:
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, numbers.Integral):
            example = next(token for token in ids if type(token) is kind)
            raise InputError(f"token ids must be integers, not {brief(example)}")
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise InputError(
                f"token id {token} is out of range: the vocabulary has ids 0 to {vocab_size - 1}"
            )
    return list(map(int, ids))


def _fields(prompt: object) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if is_conversation(prompt):
        return {"messages": prompt}
    if isinstance(prompt, (list, tuple)) or hasattr(prompt, "tolist"):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping) or not any(name in prompt for name in PROMPT_FIELDS):
        raise InputError(f"a prompt must be {_FORMS}, not {brief(prompt)}")
    if unknown := [
        name for name in prompt if name not in (*PROMPT_FIELDS, "chat_template_kwargs", "cache_salt")
    ]:
        raise InputError(f"a prompt has the unknown field {brief(unknown[0])}; it must be {_FORMS}")
    if "messages" in prompt and ("prompt" in prompt or "prompt_token_ids" in prompt):
        raise InputError("a prompt has both messages and text or token ids; give one of them")
    return prompt
