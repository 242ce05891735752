"""Reads a file of prompts: one a line, as plain text or as JSON."""

from __future__ import annotations

import codecs
import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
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
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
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
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"{label}, line {line} is not valid {(encoding or 'utf-8').upper()}"
        text = data.decode("cp1252", errors="replace")
        # Western text has few accents. Anything else is another code page, or damaged UTF-8.
        if (
            encoding
            or re.search("\ufffd|[^\x00-\x7f]{4}", text)
            or not data.decode(errors="ignore").isascii()
        ):
            raise InputError(f"{problem}; save the file as UTF-8") from None
        note(f"graphsafe: {problem}, so the file is read as Windows-1252")
    if "\0" in text:
        raise InputError(
            f"{label} is not a text file; it must be text or JSON Lines, with a prompt on each line"
        )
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
    given = [name for name in PROMPT_FIELDS if value.get(name) is not None] if isinstance(value, dict) else []
    if len(given) != 1:
        raise InputError(
            f'{place} needs one of "prompt", "messages" or "prompt_token_ids": it has {brief(value)}'
        )
    prompt = value[given[0]]
    if given == ["prompt"] and not (isinstance(prompt, str) and prompt.strip()):
        raise InputError(f'{place}: "prompt" must be text that is not empty, not {brief(prompt)}')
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


def _whole(value: Any) -> Any:
    """Data frames write 16 as 16.0 in a column that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
