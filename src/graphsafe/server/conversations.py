"""From a request's messages and tools to a prompt for the engine."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from graphsafe.engine.tokenizer import Tokenizer
from graphsafe.errors import InputError, require_choice
from graphsafe.server.fields import refuse_unknown_in_message

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OPEN_ARGUMENTS = ("add_generation_prompt", "continue_final_message", "documents")


def conversation(
    tokenizer: Tokenizer | None,
    messages: list[dict[str, Any]],
    options: Mapping[str, Any] | None,
    tools: list[dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """`options` are the request's variables for the template."""
    if tokenizer is None:
        raise InputError("this model has no tokenizer, so it takes only token ids", field="messages")
    if reserved := sorted(_reserved_variables(tokenizer.backend.__class__).intersection(options or ())):
        raise InputError(f"chat_template_kwargs may not set {reserved[0]}", field="chat_template_kwargs")
    template = str(tokenizer.backend.chat_template)
    for index, message in enumerate(messages):
        require_choice(f"messages[{index}].role", message.get("role"), _ROLES)
        refuse_unknown_in_message(message, f"messages[{index}]", template)
    return {"messages": messages, "chat_template_kwargs": {**(options or {}), "tools": tools}}


@cache
def _reserved_variables(tokenizer: Any) -> set[str]:
    """These are arguments of transformers, and one of them is a template: a program."""
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters
    return {"messages", *arguments}.difference(_OPEN_ARGUMENTS)
