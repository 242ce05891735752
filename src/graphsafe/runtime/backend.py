"""The contract of a back end, and the tape back end, which needs no GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from graphsafe.runtime.tape import Player, Tape


class Executable(Protocol):
    def replay(self) -> None: ...


class Recording(Protocol):
    """One open capture. It ends in `finish` or `abandon`, and then `close`."""

    executes: bool  # Whether operators really run while they are recorded.

    def receives_work(self) -> bool:
        """False if the next operator would go somewhere other than this recording."""

    def finish(self, tape: Tape) -> Executable:
        """End the recording. On return the recorded work has been done once."""

    def abandon(self, tape: Tape, *, opaque: bool) -> bool:
        """End the recording, do the work that it held back, and say whether that was possible."""

    def close(self) -> None: ...


class Backend(Protocol):
    """Holds what the graphs of one function on one device share."""

    @property
    def pool_bytes(self) -> int: ...

    def begin(self, generators: Sequence[torch.Generator]) -> Recording: ...

    def take_turn(self) -> None:
        """Order the caller's work after the previous call's, which used the same memory."""

    def wait(self) -> None:
        """Block until the previous call's work is over."""


class TapeBackend:
    """Operators run as they are logged, so there is never anything to catch up on."""

    executes = True
    pool_bytes = 0

    def begin(self, generators: Sequence[torch.Generator]) -> Recording:
        return self

    def take_turn(self) -> None:
        """Work on the host is over when a call returns."""

    wait = take_turn

    def receives_work(self) -> bool:
        return True

    def finish(self, tape: Tape) -> Executable:
        return Player(tape, tape.alive)

    def abandon(self, tape: Tape, *, opaque: bool) -> bool:
        return True

    def close(self) -> None:
        """Nothing was switched."""
