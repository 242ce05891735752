"""Observes a call that the user never made, and stops it before it has an effect on anything else."""

from __future__ import annotations

from graphsafe.runtime.first_run import FirstRun
from graphsafe.runtime.report import Fallback


class Halt(BaseException):
    """Not an `Exception`, so that the function's own handlers let it pass."""

    def __init__(self, cause: Fallback) -> None:
        self.cause = cause


class Rehearsal(FirstRun):
    """The tracer reports each effect just before it happens."""

    def effect(self, fallback: Fallback) -> None:
        if not self.in_section:
            raise Halt(fallback)

    hazard = effect
