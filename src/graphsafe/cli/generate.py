"""`graphsafe generate`: answer one prompt, or a file of them."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from graphsafe.cli.answer import replay_summary, stream_answer
from graphsafe.cli.options import (
    ModelOptions,
    Raw,
    SamplingOptions,
    System,
    greedy_unless_asked,
    require_template_for_system,
    uses_template,
    with_option_groups,
)
from graphsafe.cli.prompt_file import Entry, read_prompt_file
from graphsafe.cli.terminal import note, show
from graphsafe.engine.prompts import is_conversation
from graphsafe.errors import EngineError, InputError, PromptError

if TYPE_CHECKING:
    from graphsafe.engine.llm import LLM
    from graphsafe.engine.outputs import RequestOutput

# JSON allows these unescaped, but some readers end a line at them, and terminals obey others.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


@with_option_groups
def generate(
    prompt: Annotated[str | None, Argument(help="The text to answer.", show_default=False)] = None,
    *,
    input_file: Annotated[
        str | None,
        Option("--input", "-i", help="A text or JSON Lines file of prompts, or - for standard input."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write results here, as JSON Lines.")
    ] = None,
    system: System = None,
    raw: Raw = False,
    engine: ModelOptions,
    sampling: SamplingOptions,
) -> None:
    """Stream the answer to a prompt, or write the answers to a file of prompts as JSON Lines."""
    if (prompt is None) == (input_file is None):
        raise InputError("give either a prompt or --input FILE")
    if prompt is not None and not prompt.strip():
        raise InputError("the prompt is empty")
    require_template_for_system(system, raw=raw)
    engine.follow_if_not_first()
    entries = (
        [Entry("the prompt", prompt, sampling.params())]
        if input_file is None
        else read_prompt_file(input_file, sampling)
    )
    if output is not None:
        _check_writable(output, input_file)
    llm = engine.load()
    templated = uses_template(llm, system, raw=raw)
    prompts = [_prompt_of(entry, system, templated) for entry in entries]
    params = [greedy_unless_asked(entry.params, llm) for entry in entries]
    if input_file is None and output is None:
        stream_answer(llm, prompts[0], params[0])
    else:
        _answer_all(llm, entries, prompts, params, output)


def _prompt_of(entry: Entry, system: str | None, templated: bool) -> Any:
    messages: Any
    if isinstance(entry.prompt, str):
        messages = [{"role": "user", "content": entry.prompt}] if templated else None
    else:
        messages = entry.prompt.get("messages")
    if not is_conversation(messages):
        return entry.prompt
    if system is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return {"messages": messages, "chat_template_kwargs": entry.extras.get("chat_template_kwargs")}


def _check_writable(output: Path, input_file: str | None) -> None:
    """Without truncating it: earlier results survive a run that is refused."""
    existed = output.exists()
    if existed and input_file not in (None, "-") and output.samefile(str(input_file)):
        raise InputError(f"--output would overwrite the prompts in {input_file}")
    try:
        output.open("a").close()
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None
    if not existed:
        output.unlink()


def _answer_all(
    llm: LLM, entries: list[Entry], prompts: list[Any], params: list[Any], output: Path | None
) -> None:
    """Each answer is written once it and those before it are whole, so Ctrl-C keeps them."""
    before, started = llm.stats(), time.perf_counter()
    try:
        # On a terminal, the answers are their own progress bar.
        results = llm._results(prompts, params, use_tqdm=output is not None or not sys.stdout.isatty())
    except PromptError as error:
        raise InputError(f"{entries[error.index].place}: {error.cause}") from None
    escaped = output is None and not (sys.stdout.encoding or "").lower().startswith("utf")
    failures: list[str] = []
    with closing(results), _writer(output) as write:
        for entry, result in zip(entries, results, strict=True):
            failures += (
                f"{entry.place}: {it.stop_reason}" for it in result.outputs if it.finish_reason == "error"
            )
            for record in _records(entry, result):
                write(json.dumps(record, ensure_ascii=escaped).translate(_ESCAPES) + "\n")
    seconds, tokens = time.perf_counter() - started, llm.stats().generated_tokens - before.generated_tokens
    speed = f"{tokens} tokens in {seconds:.2f} s, {tokens / seconds:,.1f} tokens/s"
    note(f"{len(entries)} prompt{'s' * (len(entries) > 1)}, {speed}; {replay_summary(llm, before)}")
    if failures:
        raise EngineError(f"{len(failures):,} of the answers ended in an error, the first at {failures[0]}")


@contextmanager
def _writer(output: Path | None) -> Iterator[Callable[[str], object]]:
    if output is None:
        yield show
        return
    try:
        with output.open("w", buffering=1, encoding="utf-8", errors="backslashreplace") as file:
            yield file.write
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror or error}") from None


def _records(entry: Entry, result: RequestOutput) -> list[dict[str, Any]]:
    """One for each completion: the input's own fields, then the answer's."""
    given = {**entry.extras, **({"prompt": entry.prompt} if isinstance(entry.prompt, str) else entry.prompt)}
    answers = [
        {name: value for name, value in asdict(it).items() if value is not None} for it in result.outputs
    ]
    if result.prompt_logprobs is not None:
        answers[0]["prompt_logprobs"] = asdict(result)["prompt_logprobs"]
    for name in [name for name in given if name in answers[0]]:
        renamed = name
        while renamed in given:
            renamed = f"input_{renamed}"
        given[renamed] = given.pop(name)
    return [{**given, **answer} for answer in answers]
