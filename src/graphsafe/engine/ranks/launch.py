"""Finds out from the environment which rank this process is, and who started it."""

import json
import os
from dataclasses import dataclass

from graphsafe.errors import InputError

WORKER_VARIABLE = "GRAPHSAFE_WORKER"  # A `Launch`, for a process that the first rank starts.


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    by_torchrun: bool = False
    host: str = "127.0.0.1"  # Where the first rank listens.
    port: int = 0
    secret: str = ""


def find_launch(size: int) -> Launch | None:
    """None for a process that works alone."""
    if worker := os.environ.get(WORKER_VARIABLE):
        return Launch(**json.loads(worker))
    world = _number("WORLD_SIZE", 1) if {"RANK", "MASTER_ADDR"} <= os.environ.keys() else 1
    if size == 1:  # Several such processes are replicas. A lone one is a way to try the collectives.
        return Launch(0, 1, 0, 1) if world == 1 and "TORCHELASTIC_RUN_ID" in os.environ else None
    if world == 1:
        return Launch(0, size, 0, size)
    local = _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 1)
    return Launch(_number("RANK", 0), world, *local, by_torchrun=True, host=os.environ["MASTER_ADDR"])


def _number(name: str, default: int) -> int:
    if not (text := os.environ.get(name, str(default))).isdecimal():
        raise InputError(f"the variable {name} must be a whole number, not {text!r}")
    return int(text)
