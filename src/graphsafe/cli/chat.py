"""`graphsafe chat`: a conversation in the terminal."""

import sys
from contextlib import suppress

from graphsafe.cli.answer import stream_answer
from graphsafe.cli.options import (
    ModelOptions,
    SamplingOptions,
    System,
    greedy_unless_asked,
    with_option_groups,
)
from graphsafe.cli.terminal import note
from graphsafe.errors import InputError


@with_option_groups
def chat(
    *,
    system: System = None,
    engine: ModelOptions,
    sampling: SamplingOptions,
) -> None:
    """Talk to a model. /clear forgets the conversation; /exit or Ctrl-D leaves; Ctrl-C stops an answer."""
    llm = engine.load()
    if not getattr(llm.get_tokenizer(), "chat_template", None):
        raise InputError(f"{engine.model} has no chat template; use `graphsafe generate` to continue text")
    params = greedy_unless_asked(sampling.params(), llm)
    opening = [] if system is None else [{"role": "system", "content": system}]
    messages = opening
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives `input` editing and history.
        note("/clear forgets the conversation, /exit leaves, and Ctrl-C stops an answer.")
    while (line := _next_line(interactive)) not in ("/exit", "/quit"):
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": stream_answer(llm, asked, params)}]
            except InputError as error:
                note(f"graphsafe: {error} (/clear starts a new conversation)")
            except KeyboardInterrupt:
                if not interactive:
                    raise
                note("Stopped. That turn is forgotten.")


def _next_line(interactive: bool) -> str:
    try:
        return input("> " if interactive else "").strip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        if not interactive:
            raise
        note("")  # As in a shell, it only clears the line.
        return ""
    except UnicodeDecodeError:
        raise InputError(f"standard input is not valid {sys.stdin.encoding}") from None
