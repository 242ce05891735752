"""Keeps the text of messages from becoming control tokens, which only the chat template may write.

Before the template runs, each spelling of such a token is swapped for a placeholder. Afterwards, the
template's own tokens are swapped for secret names, the placeholders are swapped back, and a tokenizer that
knows the tokens only by those names reads the result.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, cast

import tokenizers

from graphsafe.errors import InputError

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"
TAGS = (THINK, THINK_END, CALL, CALL_END)  # A model writes these inside its reply, so a reply may hold them.
CHANNEL, MESSAGE = "<|channel|>", "<|message|>"
MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
# Other added tokens, such as Gemma's `<table>`, are only words that the model knows.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>|\[/?[A-Z_]{3,}\]|</?(think|tool_\w+)>")
_PART = 1 << 15


class Markup:
    """The control tokens of one tokenizer, and the added tokens that a template uses as markup."""

    def __init__(self, backend: Any, template: str) -> None:
        self._backend, self._added = backend, dict(backend.added_tokens_decoder)
        self.tokens = {
            it.content: token
            for token, it in self._added.items()
            if it.special or _LOOKS_LIKE_CONTROL.fullmatch(it.content) or _is_tag_in(it.content, template)
        }
        control = {
            it
            for it, token in self.tokens.items()
            if self._added[token].special or _LOOKS_LIKE_CONTROL.fullmatch(it)
        }
        self.everywhere, self.in_replies = _any_of(self.tokens), _any_of(control.difference(TAGS))
        secret = secrets.token_hex(12)
        self._names = {content: f"q{secret}x{token}q" for content, token in self.tokens.items()}

    def matches_when_normalized(self, text: str) -> bool:
        """True if the tokenizer would find a token in the text that is not spelled out there."""
        normalizer = getattr(getattr(self._backend, "backend_tokenizer", None), "normalizer", None)
        if normalizer is None or not self._normalized:
            return False
        # In overlapping parts, as normalizing takes a hundred times the text's size in memory.
        parts = (text[at : at + _PART + _PART // 8] for at in range(0, len(text), _PART))
        return any(self._normalized.search(normalizer.normalize_str(it)) for it in parts)

    def with_secret_names(self, text: str) -> str:
        return self.everywhere.sub(lambda found: self._names[found[0]], text)

    def encode(self, text: str) -> list[int]:
        """Of a text in which the tokens have their secret names."""
        reader, real = self._reader
        ids: list[int] = []
        for token in reader.encode(text, add_special_tokens=False).ids:
            if token in real or token not in self._added or token == self._backend.unk_token_id:
                ids.append(real.get(token, token))
            else:  # It is also a piece of the model's own vocabulary, as T5's `</s>` is.
                ids += (
                    it.id for letter in self._added[token].content for it in reader.model.tokenize(letter)
                )
        return ids

    @cached_property
    def _normalized(self) -> re.Pattern[str] | None:
        contents = [it for it, token in self.tokens.items() if self._added[token].normalized]
        return _any_of(contents) if contents else None

    @cached_property
    def _reader(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that shares the real one's model, and the real id of each of its added tokens."""
        real = getattr(self._backend, "backend_tokenizer", None)
        if real is None:
            raise InputError(
                "a message spells a control token, which this tokenizer cannot read as plain text"
            )
        reader = tokenizers.Tokenizer(real.model)
        reader.normalizer, reader.pre_tokenizer = real.normalizer, real.pre_tokenizer
        names = {token: self._names.get(it.content, it.content) for token, it in self._added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        reader.add_tokens(
            [
                tokenizers.AddedToken(name, **{flag: getattr(self._added[token], flag) for flag in flags})
                for token, name in names.items()
            ]
        )
        return reader, {cast(int, reader.token_to_id(name)): token for token, name in names.items()}


class Escapes:
    """The placeholders of one prompt."""

    def __init__(self, markup: Markup) -> None:
        self.markup, self.needed = markup, False
        self._stem = f"z{secrets.token_hex(8)}x"  # Letters and digits, which no filter of a template changes.
        self._hidden: dict[str, str] = {}

    def hide_turn(self, turn: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments get no tags, as a model copies users' text into them."""
        in_reply = turn["role"] in ("assistant", "system", "developer")
        return {
            self.hide(name): self.hide(it, in_reply=in_reply and name != "tool_calls")
            for name, it in turn.items()
        }

    def hide(self, value: Any, *, in_reply: bool = False) -> Any:
        """In every string, however deep it lies. A reply keeps the tags that a model writes."""
        if isinstance(value, str):
            text = (self.markup.in_replies if in_reply else self.markup.everywhere).sub(
                self._placeholder, value
            )
            self.needed = self.needed or bool(self._hidden) or self.markup.matches_when_normalized(text)
            return text
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(it, in_reply=in_reply) for key, it in value.items()}
        return (
            [self.hide(it, in_reply=in_reply) for it in value] if isinstance(value, (list, tuple)) else value
        )

    def restore(self, text: str) -> str:
        if not self._hidden:
            return text
        spelled = {placeholder: content for content, placeholder in self._hidden.items()}
        return re.sub(rf"{self._stem}\d+z", lambda found: spelled[found[0]], text)

    def _placeholder(self, found: re.Match[str]) -> str:
        return self._hidden.setdefault(found[0], f"{self._stem}{len(self._hidden)}z")


def _is_tag_in(content: str, template: str) -> bool:
    is_tag = re.fullmatch(r"\s*[<\[].+[>\]]\s*", content) is not None
    return is_tag and content.strip().replace("</", "<") in template.replace("</", "<")


def _any_of(contents: Iterable[str]) -> re.Pattern[str]:
    """Grouped by their first two characters, as a vocabulary can have thousands."""
    groups: dict[str, list[str]] = {}
    for content in sorted(filter(None, contents), key=len, reverse=True):
        groups.setdefault(content[:2], []).append(re.escape(content[2:]))
    return re.compile(
        "|".join(f"{re.escape(it)}(?:{'|'.join(rest)})" for it, rest in groups.items()) or "(?!)"
    )
