"""`graphsafe serve`: the OpenAI-compatible server."""

import os
import re
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from graphsafe.cli.options import ModelOptions, with_option_groups
from graphsafe.cli.terminal import note
from graphsafe.errors import InputError, brief, require_integer, require_number
from graphsafe.server.settings import Settings


@with_option_groups
def serve(
    name: Annotated[str | None, Argument(metavar="[MODEL]", help="A hub name or a folder.")] = None,
    *,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            help="What clients must send as a Bearer token. May be repeated. [default: $GRAPHSAFE_API_KEY]"
        ),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, Option(help="Web pages that may call it, such as https://chat.example.com, or *.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, Option(help="Other names that it is reached by, as through a proxy, or *.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="What clients call it. [default: MODEL]")] = None,
    program: Annotated[
        list[str] | None, Option(help="Also serve [NAME=]FILE.py[:FUNCTION]. May be repeated.")
    ] = None,
    max_queue: Annotated[int, Option(help="The most unfinished sequences.")] = Settings.max_queue,
    drain_seconds: Annotated[
        float, Option(help="How long open requests get after SIGTERM.")
    ] = Settings.drain_seconds,
    engine: ModelOptions,
) -> None:
    """Serve a model with OpenAI's API."""
    require_integer("--port", port, 0, 65535)
    require_integer("--max-queue", max_queue, 1)
    require_number("--drain-seconds", drain_seconds, 0, 86400)
    keys = [it.strip() for it in api_key or filter(None, [os.environ.get("GRAPHSAFE_API_KEY")])]
    if not all(keys):
        raise InputError("--api-key is empty")
    origins = _listed(
        "--allowed-origins", allowed_origins, r"[\w+.-]+://[^/\s*]+/?|null", "https://chat.example.com"
    )
    hosts = _listed("--allowed-hosts", allowed_hosts, r"[^/\s*]+", "llm.example.com")
    if name is not None and engine.model not in (name, ModelOptions.model):
        raise InputError("give the model once, either as an argument or with --model")
    engine = replace(engine, model=name or engine.model)
    engine.follow_if_not_first()
    from graphsafe.programs.loading import BUILT_IN, find_program
    from graphsafe.server import lifecycle

    programs = {it: find_program(it) for it in BUILT_IN}
    for entry in program or ():
        named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        found = find_program(named[2] if named else entry)
        if (route := named[1] if named else found.name) in programs:
            raise InputError(f"there is already a program {brief(route)}; name this one as NAME={entry}")
        programs[route] = found
    settings = Settings(
        served_model_name or engine.model, keys, max_queue, drain_seconds, programs, origins, hosts
    )
    with lifecycle.bind(host, port) as bound, engine.load() as llm:
        if lifecycle.is_loopback(bound):  # It may have been given a name of its own for that.
            settings = replace(settings, allowed_hosts=(*hosts, host))
        if not (keys or lifecycle.is_loopback(bound)):
            note("graphsafe: other machines can reach this server, and it has no --api-key")
        if llm.device.type == "cuda":
            note("graphsafe: preparing graphs")
        lifecycle.serve(llm, settings, bound, lambda line: note(f"graphsafe: {line}"))


def _listed(option: str, values: list[str] | None, pattern: str, example: str) -> list[str]:
    """The option may be repeated, and each value may be a list: with commas, or in JSON as vLLM has it."""
    items = [
        it
        for value in values or ()
        for it in re.split(r"""[\s,"']+""", re.sub(r'^\[(?=["\'\s])|(?<=["\'\s])\]$', "", value))
        if it
    ]
    for item in items:
        if item != "*" and not re.fullmatch(pattern, item):
            raise InputError(f"{option} takes values such as {example}, or *, not {brief(item)}")
    return items
