"""What the tracer tells of a call."""

from types import CodeType
from typing import Any, Protocol

import torch

from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location
from graphsafe.runtime.tape import Tape


class Listener(Protocol):
    busy: bool  # While true, the code that runs is not the user's,
    in_operator: bool  # unless it is the body of a custom operator.
    in_section: bool

    @property
    def operation_count(self) -> int: ...

    def entered(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """A Python function is about to run for the first time in this call."""

    def hazard(self, fallback: Fallback) -> None:
        """Something that no graph can hold is about to happen, and will in every call like this one."""

    def effect(self, fallback: Fallback) -> None:
        """Something that a replay would leave out is about to happen. It may be set-up that happens once."""

    def opaque_launch(self, location: Location, *, triton: bool, exposed: torch.Tensor | None) -> None:
        """Native code is about to run, or to be given the address of `exposed`."""

    def stream_event(self, verb: str, event: object, stream: Any, location: Location) -> None: ...

    def mute(self, muted: bool) -> None:
        """Importing, compiling or tuning begins or ends."""


class Logger(Listener, Protocol):
    """One that has a call's Python accounted for also logs its operators."""

    tape: Tape
