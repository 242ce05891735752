"""Text to tokens, through the checkpoint's tokenizer and chat template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from graphsafe.engine.conversations import fitted, read_tools, read_turns
from graphsafe.engine.markup import Escapes, Markup
from graphsafe.engine.template_rules import TemplateRules
from graphsafe.errors import CheckpointError, InputError, TooLongError, first_line

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Tokenizing takes a hundred times the text's size in memory, so no text may be longer than either allows.
_MAX_BYTES_PER_TOKEN, _ALWAYS_ALLOWED_BYTES = 12, 1 << 20
_USUAL_BYTES_PER_TOKEN, _BYTES_PER_VALUE, _CHUNK_CHARACTERS = 8, 4, 1 << 15
_ANCHOR = "\n"
_ANSWER = "graphsafe-answer-goes-here"
_ABOUT_THE_ENDS = ("add_special_tokens", "add_generation_prompt", "continue_final_message")  # Of one prompt.
_CUT_TOKENS = 64  # More than cutting a text in two can add to the first part.


class Draft(NamedTuple):
    """Text in which placeholders stand for whatever only looks like a control token."""

    with_placeholders: str
    escapes: Escapes

    @property
    def text(self) -> str:
        return self.escapes.restore(self.with_placeholders)


class Tokenizer:
    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self._pieces: dict[int, str] = {}
        self._template = lru_cache(8)(partial(_study, backend))

    @cached_property
    def special(self) -> dict[int, str]:
        return {token: it.content for token, it in self.backend.added_tokens_decoder.items() if it.special}

    @cached_property
    def word(self) -> list[int]:
        """Tokens to decode others behind, so that a space at their start is kept."""
        return self.backend.encode("a", add_special_tokens=False)

    @staticmethod
    def load(folder: Path, config: Any) -> Tokenizer | None:
        if not any((folder / name).exists() for name in _FILES):
            return None
        try:
            return Tokenizer(AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False))
        except Exception as error:  # Its parsers raise many types, plain Exception among them.
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None

    def encode(self, text: str | Draft, limit: int, *, add_special_tokens: bool) -> list[int]:
        """The text's tokens. Of a text far past `limit`, only enough of them to show that it is."""
        shown = text.text if isinstance(text, Draft) else text
        try:
            size = len(shown.encode())
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
        if size > min(_USUAL_BYTES_PER_TOKEN * (limit + _CUT_TOKENS), _ALWAYS_ALLOWED_BYTES):
            most, start = _most_bytes(limit), list[int]()
            if size > most:
                raise TooLongError(
                    f"the prompt is too long: it has {size:,} bytes, and {limit:,} tokens allow {most:,}"
                )
            for cuts, at in enumerate(range(0, len(shown), _CHUNK_CHARACTERS), 1):
                start += self._encode(shown[at : at + _CHUNK_CHARACTERS], False)
                if len(start) > limit + cuts * _CUT_TOKENS:
                    return start
        if not (isinstance(text, Draft) and text.escapes.needed):
            return self._encode(shown, add_special_tokens)
        markup = text.escapes.markup
        ids = markup.encode(text.escapes.restore(markup.with_secret_names(text.with_placeholders)))
        if not add_special_tokens:
            return ids
        around = self._encode("a", True)
        at = around.index(self.word[0])
        return [*around[:at], *ids, *around[at + len(self.word) :]]

    def encode_continuation(self, text: str | Draft, limit: int) -> list[int]:
        """Without the space that some tokenizers put at the start of a text."""
        ids, anchor = (self.encode(it, limit, add_special_tokens=False) for it in (text, _ANCHOR))
        shown = text.text if isinstance(text, Draft) else text
        if len(ids) <= limit and self.decode(anchor + ids) != self.decode(anchor) + shown:
            longer = _ANCHOR + text if isinstance(text, str) else Draft(_ANCHOR + text[0], text.escapes)
            joined = self.encode(longer, limit, add_special_tokens=False)
            if joined[: len(anchor)] == anchor:
                return joined[len(anchor) :]
        return ids

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self.decode([token])
        return self._pieces[token]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens, clean_up_tokenization_spaces=False)

    def as_plain_text(self, text: str, limit: int) -> Draft:
        _require_size(text, limit)
        escapes = Escapes(self._template(str(self.backend.chat_template or ""))[0])
        return Draft(escapes.hide(text), escapes)

    def render_chat(self, messages: object, options: Mapping[str, Any], limit: int) -> Draft:
        _require_size([messages, options], limit)
        turns, options = read_turns(messages), dict(options)
        tools = read_tools(options.pop("tools", None) or [])
        if not (self.backend.chat_template or options.get("chat_template")):
            raise InputError(
                "this model has no chat template; give it a plain prompt, or pass chat_template="
            )
        if continues := options.get("continue_final_message"):
            options.setdefault("add_generation_prompt", False)
        try:
            options["chat_template"] = self.backend.get_chat_template(
                options.get("chat_template"), tools or None
            )
            markup, rules = self._template(options["chat_template"])
        except (TypeError, ValueError) as error:
            raise InputError(f"the chat template cannot be used: {first_line(error)}") from None
        escapes = Escapes(markup)
        # Whoever has the model continue a reply is writing for it, with whatever tokens they like.
        begun = [turns.pop()] if continues and turns[-1]["role"] == "assistant" else []
        turns = [escapes.hide_turn(it) for it in turns]
        turns, tools = fitted([*turns, *begun], escapes.hide(tools), rules)
        for name, value in options.items():  # Templates write their variables into the prompt too.
            options[name] = (
                value if name == "chat_template" or name.endswith("_token") else escapes.hide(value)
            )
        options.setdefault("add_generation_prompt", True)
        try:
            return Draft(
                self.backend.apply_chat_template(turns, tools or None, **options, tokenize=False), escapes
            )
        except Exception as error:  # A template is a program, and may raise anything.
            reason = escapes.restore(first_line(error))
            raise InputError(f"the chat template refused these messages: {reason}") from None

    def render_next_turn(
        self, text: str, options: Mapping[str, Any], limit: int, *, after: str = ""
    ) -> Draft:
        """What the template writes from the end of one answer to the start of the next, but for `after`."""
        turns = (("user", "?"), ("assistant", _ANSWER), ("user", text))
        options = {name: it for name, it in options.items() if name not in _ABOUT_THE_ENDS}
        rendered, escapes = self.render_chat(
            [{"role": role, "content": it} for role, it in turns], options, limit
        )
        if _ANSWER not in rendered:
            raise InputError("the chat template drops earlier answers, so a turn cannot be added")
        return Draft(rendered.partition(_ANSWER)[2].removeprefix(after), escapes)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def _most_bytes(limit: int) -> int:
    return max(_MAX_BYTES_PER_TOKEN * limit, _ALWAYS_ALLOWED_BYTES)


def _require_size(value: object, limit: int) -> None:
    """Before any work on a conversation. It is allowed twice a prompt's size, as a template may drop some."""
    room, waiting = 2 * _most_bytes(limit), [value]
    while waiting:
        it = waiting.pop()
        parts = (
            [*it, *it.values()] if isinstance(it, Mapping) else it if isinstance(it, (list, tuple)) else ()
        )
        room -= len(it) if isinstance(it, str) else _BYTES_PER_VALUE * len(parts)
        if room < 0:
            size = f"more than {2 * _most_bytes(limit):,} characters"
            raise TooLongError(f"the prompt is too long: it has {size}, the most for {limit:,} tokens")
        waiting += parts


def _study(backend: Any, template: str) -> tuple[Markup, TemplateRules]:
    render = partial(
        backend.apply_chat_template, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    return Markup(backend, template), TemplateRules(template, render)
