"""Starts the other ranks on this host. Run as a program, it is one of them."""

from __future__ import annotations

import json
import numbers
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from subprocess import DEVNULL, Popen
from typing import TYPE_CHECKING, Any

from graphsafe.engine.ranks.launch import WORKER_VARIABLE, Launch
from graphsafe.errors import EngineError, InputError
from graphsafe.models.families import worker_environment

if TYPE_CHECKING:
    from graphsafe.engine.settings import Arguments


def start(launch: Launch, rank: int, arguments: Arguments, threads: int) -> Popen[bytes]:
    """Not by multiprocessing, which would run the user's script again. Its own session spares it Ctrl-C."""
    environment = os.environ | {
        **worker_environment(),
        WORKER_VARIABLE: json.dumps(asdict(replace(launch, rank=rank, local_rank=rank))),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": str(threads),
    }
    command = [sys.executable, "-P", "-m", __name__, json.dumps(vars(arguments), default=_plain)]
    return Popen(command, env=environment, stdin=DEVNULL, stdout=DEVNULL, start_new_session=True)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value).removeprefix("torch.")


if __name__ == "__main__":
    from graphsafe.engine.llm import LLM

    try:
        LLM(**json.loads(sys.argv[1]))
    except (InputError, EngineError, ConnectionError):  # The first rank reports it, or is gone.
        sys.exit(2)
