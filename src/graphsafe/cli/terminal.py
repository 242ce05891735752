"""Writes text so that a terminal shows it, and never obeys it."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def show(text: str) -> None:
    """To standard output: escaped on a terminal, and exactly as it is in a pipe or file."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def note(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
