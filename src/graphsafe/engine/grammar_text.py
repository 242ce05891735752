"""Turns a constraint into llguidance's notation, and tries a long one in a process of its own.

llguidance recurses along a chain of references, so a long chain overflows the stack and kills the process.
Some long patterns take it quadratic time and memory. The trial runs this file, and so imports little.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

# Free whitespace lets a model that has lost its way write blanks until its tokens run out.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_HARMLESS_CHARACTERS = 4096
_TRIAL_SECONDS, _TRIAL_BYTES = 10, 2 << 30
_TRIAL_STACK_BYTES = 1 << 20  # Less than any thread that will use the grammar has.
_REFUSED = 3


def needs_trial(text: str) -> bool:
    return len(text) > _HARMLESS_CHARACTERS


def grammar_of(kind: str, text: str) -> str:
    """Raises ValueError."""
    if not needs_trial(text):
        return _converted(kind, text)
    command, environment = [sys.executable, "-P", __file__, kind], {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        trial = subprocess.run(
            command,
            input=text.encode(),
            capture_output=True,
            timeout=_TRIAL_SECONDS,
            env=os.environ | environment,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"it takes more than {_TRIAL_SECONDS} s to compile") from None
    if trial.returncode == _REFUSED:
        raise ValueError(trial.stdout.decode())
    if trial.returncode:
        raise ValueError("it is too large, or its references go too deep")
    return trial.stdout.decode()


def json_rule(schema: dict[str, Any]) -> str:
    """The right side of a Lark rule. The schema stays a root, so that its references hold."""
    own = schema.get("x-guidance")
    return "%json " + json.dumps(
        {**schema, "x-guidance": _JSON_LAYOUT | (own if isinstance(own, dict) else {})}
    )


def _converted(kind: str, text: str) -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if kind == "json":
        lark = f"start: {json_rule(json.loads(text))}"
    elif kind == "regex":
        lark = f"start: /{regex_to_lark(text, '')}/"
    elif kind == "choice":  # As one terminal: the parser gives up on more than 2,000 alternatives.
        lark = "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(text)))
    else:
        try:
            lark = any_to_lark(text)
        except Exception as error:  # GBNF's parser has no base class of errors.
            raise ValueError(f"it is neither Lark nor GBNF: {error}") from None
    # Forcing tokenizes fixed text, and then rejects the result if that is an added token, such as <think>.
    return lark + '\n%llguidance {"no_forcing": true}\n'


def _try_grammar() -> None:
    """Only survival counts. The real compilation, with the real tokenizer, reports what is wrong."""
    from llguidance import LLMatcher, LLTokenizer

    try:
        output, status = _converted(sys.argv[1], sys.stdin.buffer.read().decode()), 0
        LLMatcher.validate_grammar(output)
        LLMatcher(LLTokenizer("byte"), output, log_level=0).compute_bitmask()
    except ValueError as error:
        output, status = str(error), _REFUSED
    sys.stdout.buffer.write(output.encode())
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (_TRIAL_BYTES, _TRIAL_BYTES))
    threading.stack_size(_TRIAL_STACK_BYTES)
    (thread := threading.Thread(target=_try_grammar)).start()
    thread.join()
    sys.exit(1)
