"""Reads a file of prompts: one a line, as plain text or as JSON."""

from __future__ import annotations

import json
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from graphsafe.cli.options import SamplingOptions
from graphsafe.cli.terminal import note
from graphsafe.engine.params import SamplingParams
from graphsafe.engine.prompts import PROMPT_FIELDS, is_conversation
from graphsafe.errors import InputError, brief

MAX_BYTES = 256 << 20
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Given every code page to choose from, a detector misreads short Western text.
_ENCODINGS = (
    "utf-8",
    "utf-8-sig",
    "cp1252",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
)
_FIELDS = {*_SAMPLING_FIELDS, *PROMPT_FIELDS, "chat_template_kwargs"}
_FIELDS_BY_LETTERS = {name.replace("_", ""): name for name in _FIELDS}
# A letter away from a short name lies another word, such as "speed", and from a prompt's, "prompt_id".
_LONG_OPTIONS = [it for it, name in _FIELDS_BY_LETTERS.items() if len(it) > 4 and name not in PROMPT_FIELDS]
# What other programs call a field. These are too far from our names to pass for slips.
_OTHER_NAMES = {
    "max_tokens": "max_new_tokens max_completion_tokens max_output_tokens max_length n_predict num_predict",
    "n": "num_return_sequences",
    "temperature": "temp do_sample",
    "repetition_penalty": "repeat_penalty rep_penalty",
    "frequency_penalty": "freq_penalty",
    "seed": "random_seed",
    "stop": "stop_sequences stop_strings",
    "logprobs": "top_logprobs",
    "structured_outputs": "response_format json_schema regex grammar guided_json guided_regex guided_choice "
    "guided_grammar",
    "messages": "system system_prompt",
    "chat_template_kwargs": "tools enable_thinking reasoning_effort",
}
_MEANT = {other.replace("_", ""): name for name, others in _OTHER_NAMES.items() for other in others.split()}
_UNSUPPORTED = {
    "mintokens",
    "minnewtokens",
    "typicalp",
    "numbeams",
    "bestof",
    "badwords",
    "norepeatngramsize",
}
_GROUPS_OF_OPTIONS = {"samplingparams", "generationconfig"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class Entry(NamedTuple):
    place: str
    prompt: Any  # Text, or a dict with messages or token ids.
    params: SamplingParams
    extras: Mapping[str, Any] = MappingProxyType({})  # Fields such as an id, which the result repeats.


def read_prompt_file(name: str, sampling: SamplingOptions) -> list[Entry]:
    label = "standard input" if name == "-" else name
    text = _decode(_read(name), label).removesuffix("\x1a")
    # Not `splitlines`: a prompt may hold a form feed or a line separator. Joined files repeat their mark.
    text = re.sub("(?m)^\ufeff+", "", re.sub("\r+\n?", "\n", text))
    if Path(name).suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text):
        entries = [_entry(f"{label}, {where}", value, sampling) for where, value in _json_values(text, label)]
    else:
        lines, params = enumerate(map(str.strip, text.split("\n")), 1), sampling.params()
        entries = [Entry(f"{label}, line {number}", line, params) for number, line in lines if line]
    if not entries:
        raise InputError(f"{label} has no prompts")
    return entries


def _read(name: str) -> bytes:
    try:
        if name == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(name).expanduser().open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{name} is larger than {MAX_BYTES >> 20} MiB; split it")
    return data


def _decode(data: bytes, label: str) -> str:
    import chardet

    found = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # It names none for text with control characters.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{label}, line {line} is not valid {encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{label} is not a text file; it must be text or JSON Lines, saved as UTF-8")
    if encoding == "cp1252" and not text.isascii():
        note(f"graphsafe: {label} is read as Windows-1252; if it is anything else, save it as UTF-8")
    return text


def _json_values(text: str, label: str) -> Iterator[tuple[str, Any]]:
    """Values may span lines, and a file that is one array of prompts means those prompts."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while (start := _skip(text, position)) < len(text):
        line += text.count("\n", position, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply or has too long a number")
            raise InputError(f"{label}, line {line} is not valid JSON: {cause}") from None
        whole_file = position == 0 and _skip(text, end) == len(text)
        if whole_file and isinstance(value, list) and not _is_one_prompt(value):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line, position = line + text.count("\n", start, end), end


def _skip(text: str, position: int) -> int:
    gap = _BETWEEN_VALUES.match(text, position)
    return gap.end() if gap else position


def _is_one_prompt(items: list[Any]) -> bool:
    return is_conversation(items) or (bool(items) and isinstance(items[0], int))


def _entry(place: str, value: Any, sampling: SamplingOptions) -> Entry:
    if isinstance(value, str):
        value = {"prompt": value}
    elif isinstance(value, list) and _is_one_prompt(value):
        value = {"prompt_token_ids" if isinstance(value[0], int) else "messages": value}
    for name, it in value.items() if isinstance(value, dict) else ():
        if it is not None and (advice := _advice(name)):
            raise InputError(
                f"{place}: {brief(name)} would have no effect; {advice}. If it is your own field, rename it"
            )
    given = [name for name in PROMPT_FIELDS if value.get(name) is not None] if isinstance(value, dict) else []
    if len(given) != 1:
        raise InputError(
            f'{place} needs one of "prompt", "messages" or "prompt_token_ids": it has {brief(value)}'
        )
    prompt = value[given[0]]
    if given == ["prompt"] and not (isinstance(prompt, str) and prompt.strip()):
        raise InputError(f'{place}: "prompt" must be text that is not empty, not {brief(prompt)}')
    for message in prompt if given == ["messages"] and isinstance(prompt, list) else ():
        role = message.get("role") if isinstance(message, dict) else None
        if (
            isinstance(role, str) and role not in _ROLES and _letters(role) in _ROLES
        ):  # Templates may skip it.
            raise InputError(f'{place}: the role {brief(role)} should be "{_letters(role)}"')
    overrides = {
        name: _whole(it) for name, it in value.items() if name in _SAMPLING_FIELDS and it is not None
    }
    extras = {
        name: it for name, it in value.items() if name not in _SAMPLING_FIELDS and name not in PROMPT_FIELDS
    }
    try:
        return Entry(
            place, prompt if given == ["prompt"] else {given[0]: prompt}, sampling.params(**overrides), extras
        )
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


@lru_cache(1024)  # Most lines have the same fields.
def _advice(name: str) -> str | None:
    """For a field that seems meant to change the answer, and would not."""
    if name in _FIELDS:
        return None
    letters = _letters(name)
    if letters in _UNSUPPORTED:
        return "there is no such option"
    if letters in _GROUPS_OF_OPTIONS:
        return "put its fields beside the prompt"
    if letters in _MEANT:
        return f'use "{_MEANT[letters]}"'
    same = _FIELDS_BY_LETTERS.get(letters) or _FIELDS_BY_LETTERS.get(letters.removesuffix("s"))
    alike = [
        it for it in get_close_matches(letters, _LONG_OPTIONS, cutoff=0.8) if abs(len(it) - len(letters)) < 3
    ]
    if same or alike:
        return f'it should be "{same or _FIELDS_BY_LETTERS[alike[0]]}"'
    return None


def _letters(word: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", word).lower())


def _whole(value: Any) -> Any:
    """Data frames write 16 as 16.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
