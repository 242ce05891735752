"""Any rank but the first. It does as it is told, and does not outlive that one."""

from __future__ import annotations

import ipaddress
import logging
import os
import signal
import sys
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch

from graphsafe.engine.executor import ORDERS, Executor
from graphsafe.engine.ranks import communicator, links, rounding
from graphsafe.engine.ranks.launch import Launch
from graphsafe.engine.ranks.links import Ending, encode
from graphsafe.errors import EngineError, InputError, first_line
from graphsafe.layers.ranks import Ranks

if TYPE_CHECKING:
    from graphsafe.engine.settings import Arguments

_NEWS_SECONDS = 0.5  # A collective may fail a moment before we hear of the end that caused it.


class Follower:
    def __init__(self, launch: Launch) -> None:
        try:
            if launch.by_torchrun:
                port, secret = communicator.torchruns_store().get("leader").decode().split()
                launch = replace(launch, port=int(port), secret=secret)
            self._leader = links.connect(launch)
        except (OSError, torch.distributed.DistError) as error:
            reason = f"rank 0 has ended, or cannot be reached at {launch.host}: {first_line(error)}"
            raise EngineError(reason) from None
        self.launch, self.ranks = launch, Ranks(launch.rank, launch.size)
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
        port, leaders_address, settings = self._ask(facts)
        rounding.adopt(settings)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Or it would take memory on the first GPU too.
        own = self._leader.orders.own_address
        if ipaddress.ip_address(own).is_loopback:  # On the first rank's host, and no use to any other.
            own = leaders_address
        communicator.join(self.ranks, device, (self.launch.host, port), own)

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
