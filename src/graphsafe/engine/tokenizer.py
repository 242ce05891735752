"""Text to tokens, through the checkpoint's tokenizer and chat template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from graphsafe.errors import CheckpointError, InputError, brief, first_line

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CHARACTERS_PER_TOKEN = 8
_ANCHOR = "\n"
_ANSWER = "graphsafe-answer-goes-here"
_CUT_TOKENS = 64  # More than cutting a text in two can add to the first part.


class Tokenizer:
    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self._pieces: dict[int, str] = {}

    @staticmethod
    def load(folder: Path, config: Any) -> Tokenizer | None:
        if not any((folder / name).exists() for name in _FILES):
            return None
        try:
            return Tokenizer(AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False))
        except Exception as error:  # Its parsers raise many types, plain Exception among them.
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None

    def encode(self, text: str, limit: int, *, add_special_tokens: bool) -> list[int]:
        """The text's tokens. Of a text far past `limit`, only enough of them to show that it is."""
        size = _CHARACTERS_PER_TOKEN * (limit + _CUT_TOKENS)
        while True:
            part = text[:size]
            try:
                part.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"the text is not valid Unicode at character {error.start}") from None
            ids = self.backend.encode(part, add_special_tokens=add_special_tokens, verbose=False)
            if size >= len(text) or len(ids) > limit + _CUT_TOKENS:
                return ids
            size *= 4

    def encode_continuation(self, text: str, limit: int) -> list[int]:
        """Without the space that some tokenizers put at the start of a text."""
        ids, anchor = (self.encode(it, limit, add_special_tokens=False) for it in (text, _ANCHOR))
        if len(ids) <= limit and self.decode(anchor + ids) != self.decode(anchor) + text:
            joined = self.encode(_ANCHOR + text, limit, add_special_tokens=False)
            if joined[: len(anchor)] == anchor:
                return joined[len(anchor) :]
        return ids

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self.decode([token])
        return self._pieces[token]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens, clean_up_tokenization_spaces=False)

    def render_chat(self, messages: object, options: Mapping[str, Any]) -> str:
        if not isinstance(messages, (list, tuple)) or not messages:
            raise InputError(f"messages must be a list that is not empty, not {brief(messages)}")
        turns = [_checked_message(message) for message in messages]
        if not (self.backend.chat_template or options.get("chat_template")):
            raise InputError(
                "this model has no chat template; give it a plain prompt, or pass chat_template="
            )
        try:
            return self.backend.apply_chat_template(
                turns, **{"add_generation_prompt": True, **options}, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the chat template refused these messages: {first_line(error)}") from None

    def render_next_turn(self, text: str, options: Mapping[str, Any]) -> str:
        """What the template writes from the end of one answer to the start of the next."""
        turns = (("user", "?"), ("assistant", _ANSWER), ("user", text))
        rendered = self.render_chat([{"role": role, "content": it} for role, it in turns], options)
        if _ANSWER not in rendered:
            raise InputError("the chat template drops earlier answers, so a turn cannot be added")
        return rendered.partition(_ANSWER)[2]


def _checked_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"each message needs a role and content, unlike {brief(message)}")
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(it, Mapping) and isinstance(it.get("text"), str) for it in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise InputError(f"a message's content must be text, not {brief(content)}")
    return {**message, "content": content or ""}
