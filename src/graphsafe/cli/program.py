"""`graphsafe run`: run a reasoning program on one prompt."""

from __future__ import annotations

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperCommand

from graphsafe.cli.answer import replay_summary
from graphsafe.cli.options import (
    ModelOptions,
    Raw,
    SamplingOptions,
    System,
    require_template_for_system,
    uses_template,
    with_option_groups,
)
from graphsafe.cli.terminal import note, show
from graphsafe.errors import InputError, brief

if TYPE_CHECKING:
    from graphsafe.programs.loading import Program


class Command(TyperCommand):
    """Passes unknown options on. It hides `-m` from the parser, which would find it within "-5 times 3"."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.ignore_unknown_options = True
        for parameter in self.params:
            parameter.opts = [it for it in parameter.opts if it != "-m"]
        return super().parse_args(ctx, ["--model" if it == "-m" else it for it in args])


@with_option_groups
def run_program(
    line: Context,
    name: Annotated[
        str,
        Argument(
            metavar="PROGRAM",
            help="self_consistency, tree_of_thought, graph_of_thought, beam_search, or FILE.py[:FUNCTION].",
        ),
    ],
    words: Annotated[
        list[str] | None,
        Argument(metavar="PROMPT [--OPTION VALUE]...", help="The question, and the program's own options."),
    ] = None,
    *,
    system: System = None,
    raw: Raw = False,
    as_json: Annotated[bool, Option("--json", help="Print the whole result, and not only its text.")] = False,
    engine: ModelOptions,
    sampling: SamplingOptions,
) -> None:
    """Run a reasoning program, built in or from your own file.

    Each has options of its own, such as --samples, --depth, --proposals and --num-beams.
    """
    from graphsafe.programs.loading import find_program

    require_template_for_system(system, raw=raw)
    engine.follow_if_not_first()
    program = find_program(name)
    prompt, given = _split(words or [], program)
    # A program may have an option of the same name as one of ours.
    typed = {
        key: it
        for key, it in line.params.items()
        if key not in ("name", "words")
        and getattr(line.get_parameter_source(key), "name", "") == "COMMANDLINE"
    }
    options = program.checked({key: it for key, it in typed.items() if key in program.options} | given)
    if not program.takes_params and (
        idle := [it for it in asdict(sampling) if it in typed and it not in options]
    ):
        raise InputError(f"{program.name} has no parameter called params, so {idle[0]} would not reach it")
    with engine.load() as llm:
        messages = [{"role": "system", "content": system}] * (system is not None)
        templated = uses_template(llm, system, raw=raw)
        context = llm.context([*messages, {"role": "user", "content": prompt}] if templated else prompt)
        before, started = llm.stats(), time.perf_counter()
        result = asyncio.run(program.run(context, sampling.params(), options))
        text = result.get("text") if isinstance(result, dict) else result
        if as_json or not (isinstance(text, str) or result is None):
            text = json.dumps(result, ensure_ascii=False)
        show("" if text is None else f"{text}\n")
        stats, seconds = llm.stats(), time.perf_counter() - started
        note(
            f"{stats.generated_tokens} tokens in {seconds:.2f} s; {stats.prefill_tokens} prompt tokens "
            f"computed and {stats.reused_tokens} reused; {replay_summary(llm, before)}"
        )


def _split(words: list[str], program: Program) -> tuple[str, dict[str, Any]]:
    prompts, options, rest = [], {}, list(words)
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        if not flag.startswith("--") or " " in flag:
            prompts.append(word)
            continue
        name = flag[2:].replace("-", "_")
        if not equals:
            alone = not rest or rest[0].startswith("--")
            switch = program.options.get(name) is bool and (alone or rest[0].lower() not in ("true", "false"))
            value = "true" if alone or switch else rest.pop(0)
        options[name] = _value(value, program, name)
    if len(prompts) != 1 or not prompts[0].strip():
        raise InputError(f"give one prompt that is not empty, in quotes, and not {brief(prompts)}")
    return prompts[0], options


def _value(text: str, program: Program, name: str) -> Any:
    """JSON if the option takes that value, and otherwise the text itself."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text.lower() if text in ("True", "False") else text)
        if program.accepts(name, value) or not program.accepts(name, text):
            return value
    return text
