"""The first rank's hold on the others. If any of them ends, all end, and whoever waits is told why."""

from __future__ import annotations

import logging
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch

from graphsafe.engine.launched import Mark
from graphsafe.engine.ranks import communicator, links, rounding, workers
from graphsafe.engine.ranks.launch import Launch
from graphsafe.engine.ranks.links import Ending, Peer, encode
from graphsafe.errors import EngineError, InputError, first_line
from graphsafe.layers.ranks import Ranks

if TYPE_CHECKING:
    from graphsafe.engine.executor import Executor
    from graphsafe.engine.settings import Arguments

_NEWS_SECONDS = 1.0  # A collective may fail a moment before we hear which rank ended.
_EXIT_SECONDS = 15.0
_LATE_SECONDS = 20.0
_threads_before: list[int] = []  # A stack, so that engines may close in any order.
_log = logging.getLogger("graphsafe")


class Leader:
    """An error in its `with` block, which lasts while the model loads, ends the other ranks too."""

    _torchrun_is_spent = False

    def __init__(self, launch: Launch) -> None:
        self.launch, self.ranks = launch, Ranks(0, launch.size)
        self._ending: Ending | None = None
        self._executor: Executor | None = None
        self._peers: list[Peer] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._watchers: list[threading.Thread] = []
        self._store_server: object = None
        self._shares_cores, self._pid = False, os.getpid()
        self._lock, self._ended, self._closing = threading.Lock(), threading.Event(), False

    def __enter__(self) -> Self:
        if self.launch.by_torchrun:  # At once, so that the others hear of whatever is refused.
            if Leader._torchrun_is_spent:
                raise InputError(
                    "under torchrun, only one LLM can be tensor parallel: the other ranks end with it"
                )
            Leader._torchrun_is_spent = True
            with self._gathering() as launch:
                store = communicator.torchruns_store()
                store.set("leader", f"{launch.port} {launch.secret}")
            store.delete_key("leader")  # torchrun keeps its store when it restarts a job.
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            failure = self._blame(error)
            self.close()
            if failure is not error:
                raise failure from None

    @property
    def failure(self) -> Exception | None:
        if self._ending is None:
            return None
        return (InputError if self._ending.is_refusal else EngineError)(self._ending.reason)

    def meet(
        self, arguments: Arguments, device: torch.device, facts: dict[str, str], *, shares_cores: bool
    ) -> None:
        if not self.launch.by_torchrun:
            threads = max(1, torch.get_num_threads() // self.launch.size)
            if shares_cores:
                self._shares_cores = True
                _threads_before.append(torch.get_num_threads())
                torch.set_num_threads(threads)
            arguments = replace(arguments, device=device)  # "auto" may mean another GPU to a new process.
            with self._gathering() as launch:
                for rank in range(1, launch.size):
                    self._processes.append(workers.start(launch, rank, arguments, threads))
        for rank, theirs in enumerate(self._hear(), 1):
            if name := next((it for it in facts if theirs.get(it) != facts[it]), None):
                raise InputError(f"{name} is {facts[name]} on rank 0, and {theirs.get(name)} on rank {rank}")
        self._store_server = server = communicator.host_store(links.listen(self.launch.host))
        address = server.host, server.port
        del server
        own = self._peers[-1].orders.own_address if self._peers else self.launch.host
        self._tell(encode([address[1], own, rounding.read()]))
        communicator.join(self.ranks, device, address, own)

    def least(self, numbers: list[int]) -> list[int]:
        least = [min(column) for column in zip(numbers, *self._hear(), strict=True)]
        self._tell(encode(least))
        return least

    def lead(self, executor: Executor) -> None:
        """Returns once every rank has loaded."""
        self._hear()
        self._executor, executor.leader = executor, self

    @contextmanager
    def ordering(self, name: str, arguments: Sequence[Any]) -> Iterator[None]:
        """An order that this rank left half done would pair the others' collectives with the wrong ones."""
        self._require_all_alive()
        order = encode([name, arguments])
        with _ctrl_c_put_off():
            try:
                self._tell(order)
                yield
            except BaseException as error:
                self._blame(error)
                raise self.failure or error from error

    def watching(self, event: Mark) -> Mark:
        return _Watched(event, self)

    def close(self) -> None:
        """Every rank frees its graphs before the communicator."""
        if os.getpid() != self._pid:  # A forked child, as it exits.
            return
        if self._executor and (mark := self._executor.transfers.mark()):
            with suppress(RuntimeError):  # While a rank's death would still end the kernels that wait for it.
                self.watching(mark).synchronize()
        self._closing = True
        with suppress(OSError):
            self._tell(encode(None))
        if self._executor:
            self._executor.close()
            self._executor = None
        if self._ending is None:
            communicator.leave(self.ranks)
        for watcher in self._watchers:
            watcher.join(_EXIT_SECONDS)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        self._drop_ranks(None)
        if self._shares_cores:
            torch.set_num_threads(_threads_before.pop())

    @contextmanager
    def _gathering(self) -> Iterator[Launch]:
        """The block tells the others where to come."""
        began, warned = time.monotonic(), False

        def check(missing: list[int]) -> None:
            nonlocal warned
            for rank, process in enumerate(self._processes, 1):
                if process.poll() is not None:
                    raise EngineError(f"rank {rank} ended as it started, with status {process.returncode}")
            waited, who = time.monotonic() - began, ", ".join(f"rank {it}" for it in missing)
            if waited > communicator.PATIENCE.total_seconds():
                raise EngineError(f"{who} did not come within {communicator.PATIENCE}")
            if waited > _LATE_SECONDS and not warned:
                warned = True
                _log.warning("still waiting for %s to start", who)

        with links.listen(self.launch.host) as listener:
            launch = replace(self.launch, port=listener.getsockname()[1], secret=secrets.token_hex(16))
            yield launch
            self._peers = links.accept(listener, launch, check)
        for pair in enumerate(self._peers, 1):
            self._watchers.append(threading.Thread(target=self._watch, args=pair, daemon=True))
            self._watchers[-1].start()

    def _tell(self, message: bytes) -> None:
        for peer in self._peers:
            peer.orders.send(message)

    def _hear(self) -> list[Any]:
        return [peer.orders.receive() for peer in self._peers]

    def _require_all_alive(self) -> None:
        if failure := self.failure:
            raise failure

    def _watch(self, rank: int, peer: Peer) -> None:
        said = peer.wait_for_end()
        if not self._closing:
            self._end(
                said._replace(reason=f"rank {rank}: {said.reason}") if said else Ending(f"rank {rank} died")
            )

    def _blame(self, error: BaseException) -> BaseException:
        """End all ranks over this error. Returns it, unless it only followed from another rank's end."""
        if isinstance(error, (OSError, RuntimeError)) and self._peers:
            self._ended.wait(_NEWS_SECONDS)
        is_cause = self._end(
            Ending(f"rank 0: {first_line(error)}", isinstance(error, InputError) and not self._executor)
        )
        return error if is_cause else self.failure or error

    def _end(self, ending: Ending) -> bool:
        """Wakes whatever waits for a rank: a socket, a vote or a kernel. False if it came second."""
        with self._lock:
            if self._ending:
                return False
            self._ending = ending
        self._ended.set()
        threading.Thread(target=communicator.abort, args=(self.ranks,), daemon=True).start()
        self._drop_ranks(ending)
        return True

    def _drop_ranks(self, ending: Ending | None) -> None:
        for peer in self._peers:
            peer.close(ending)
        for process in self._processes:
            process.kill()
            process.wait()
        self._store_server = None


class _Watched:
    """A device that waits for a lost rank never reaches its event, or reaches it with wrong results."""

    def __init__(self, event: Mark, leader: Leader) -> None:
        self._event, self._leader, self._began = event, leader, time.monotonic()

    def query(self) -> bool:
        reached = self._event.query()
        if not reached and time.monotonic() - self._began > communicator.PATIENCE.total_seconds():
            self._leader._end(Ending(f"some rank has not answered for {communicator.PATIENCE}"))
        self._leader._require_all_alive()
        return reached

    def synchronize(self) -> None:
        while not self.query():
            time.sleep(0)


@contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or not callable(
        handler := signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    caught: dict[int, Any] = {}
    # Not a Python function, which the runtime would take for a side effect of the call that it observes.
    signal.signal(signal.SIGINT, caught.__setitem__)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for number, frame in caught.items():
        handler(number, frame)
