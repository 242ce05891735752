"""Any rank but the first. It does as it is told, and does not outlive that one."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch

from graphsafe.engine.executor import ORDERS, Executor
from graphsafe.engine.ranks import communicator, links
from graphsafe.engine.ranks.launch import Launch
from graphsafe.engine.ranks.links import Ending, encode
from graphsafe.errors import InputError, first_line
from graphsafe.layers.ranks import Ranks

if TYPE_CHECKING:
    from graphsafe.engine.settings import Arguments

_NEWS_SECONDS = 0.5  # A collective may fail a moment before we hear of the end that caused it.


class Follower:
    def __init__(self, launch: Launch) -> None:
        if launch.by_torchrun:
            port, secret = communicator.torchruns_store().get("leader").decode().split()
            launch = replace(launch, port=int(port), secret=secret)
        self.launch, self.ranks, self._leader = launch, Ranks(launch.rank, launch.size), links.connect(launch)
        self._leaving = False
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        logging.getLogger("graphsafe").setLevel(logging.ERROR)  # The first rank gives the same warnings.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, (OSError, RuntimeError)):
            self._watcher.join(_NEWS_SECONDS)
        self._leaving = True
        self._leader.close(
            None if error is None else Ending(first_line(error), isinstance(error, InputError))
        )

    def meet(
        self, arguments: Arguments, device: torch.device, facts: dict[str, str], *, shares_cores: bool
    ) -> None:
        port = self._ask(facts)
        communicator.join(self.ranks, device, (self.launch.host, port), self._leader.orders.own_address)

    def least(self, numbers: list[int]) -> list[int]:
        return self._ask(numbers)

    def follow(self, executor: Executor) -> None:
        if self.launch.by_torchrun and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):  # All ranks get them, and the first may drain.
                signal.signal(number, signal.SIG_IGN)
        order = self._ask("loaded")
        with executor.on_device():
            while order is not None:
                ORDERS[order[0]](executor, *order[1])
                order = self._leader.orders.receive()
        executor.close()
        communicator.leave(self.ranks)

    def _ask(self, message: Any) -> Any:
        self._leader.orders.send(encode(message))
        return self._leader.orders.receive()

    def _watch(self) -> None:
        """The main thread may be stuck in a collective, so nothing gentler than `_exit` will do."""
        said = self._leader.wait_for_end()
        if self._leaving:
            return
        if self.launch.by_torchrun:
            reason = said.reason if said else "rank 0 died"
            print(f"graphsafe: rank {self.launch.rank} ends; {reason}", file=sys.stderr, flush=True)
        os._exit(1)
