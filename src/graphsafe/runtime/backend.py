"""The contract of a back end, and the tape back end, which needs no GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import torch

from graphsafe.runtime.player import Player
from graphsafe.runtime.tape import Operation, Tape

if TYPE_CHECKING:
    from graphsafe.runtime.parallel.schedule import Schedule


class Executable(Protocol):
    schedules: Sequence[Schedule]  # Of the segments that were planned for several streams.

    def replay(self) -> None: ...


class Recording(Protocol):
    """One open capture. It ends in `finish` or `abandon`, and then `close`."""

    executes: bool  # Whether operators really run while they are recorded.
    holds_memory: bool = False  # Whether it may need more than a serial graph would.

    def receives_work(self) -> bool:
        """False if the next operator would go somewhere other than this recording."""

    def run(
        self, tape: Tape, operation: Operation, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Record the operation that will be the tape's next."""
        return run(*args, **kwargs)

    def size(self) -> int:
        """How many pieces of work the open segment holds, if operators do not really run."""

    def pause(self, tape: Tape) -> None:
        """End the segment and do its work. What follows really runs, until `resume`."""

    def in_replays(self, tensor: torch.Tensor, tape: Tape) -> torch.Tensor:
        """Where a step between segments will find this tensor."""

    def resume(self) -> None:
        """Begin the next segment. Tensors that are allocated from now on belong to the graph."""

    def insert(self, step: Callable[[], None], first_time: Callable[[], None], tape: Tape) -> None:
        """Have each replay run `step` before the new segment, and this call run `first_time`."""

    def finish(self, tape: Tape) -> Executable:
        """End the recording. On return the recorded work has been done once."""

    def abandon(self, tape: Tape, *, opaque: bool) -> bool:
        """End the recording, do the work that it held back, and say whether that was possible."""

    def keep_in_step(self) -> None:
        """Once abandoned: order the function's work and the caller's, as if they shared a stream."""

    def as_caller(self) -> AbstractContextManager[None]:
        """Once abandoned: where a section runs."""
        return nullcontext()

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


class TapeBackend(Recording):
    """Operators run as they are logged, so there is never anything to catch up on."""

    executes = True
    pool_bytes = 0

    def begin(self, generators: Sequence[torch.Generator]) -> Recording:
        return self

    def take_turn(self) -> None:
        """Work on the host is over when a call returns, and no stream was switched."""

    wait = resume = keep_in_step = close = take_turn

    def receives_work(self) -> bool:
        return True

    def size(self) -> int:
        return 0

    def pause(self, tape: Tape) -> None:
        """A section is one more entry in the log."""

    def in_replays(self, tensor: torch.Tensor, tape: Tape) -> torch.Tensor:
        return tensor

    def insert(self, step: Callable[[], None], first_time: Callable[[], None], tape: Tape) -> None:
        first_time()

    def finish(self, tape: Tape) -> Executable:
        return Player(tape.operations, tape.externals, tape.alive)

    def abandon(self, tape: Tape, *, opaque: bool) -> bool:
        return True
