"""The engine's own process group, which leaves torch's default one to the user. It takes private calls."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from graphsafe.layers.ranks import Ranks

PATIENCE = timedelta(minutes=10)  # With a rank that lives, and does not answer.
_AGENT_PATIENCE = timedelta(seconds=5)
# torch would end the whole process over a lost rank, and go on polling a store that is gone.
_NCCL_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}


def host_store(listener: socket.socket) -> distributed.TCPStore:
    """For as long as the result is held. It takes the socket over."""
    host, port, *_ = listener.getsockname()
    host = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    return distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def torchruns_store() -> Any:
    """One that torchrun's agents hold was there before any rank. If it is gone, so is the first node."""
    by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = next(distributed.rendezvous("env://", timeout=_AGENT_PATIENCE if by_agent else PATIENCE))[0]
    store.set_timeout(PATIENCE)
    return distributed.PrefixStore("graphsafe", store)


def join(ranks: Ranks, device: torch.device, store_address: tuple[str, int], own_address: str) -> None:
    store = distributed.TCPStore(*store_address, timeout=PATIENCE)
    group: Any = distributed.ProcessGroup(store, ranks.rank, ranks.size)
    if device.type == "cuda":
        kind, options = group.BackendType.NCCL, distributed.ProcessGroupNCCL.Options()
        options._timeout = PATIENCE
        with _variables(_NCCL_SETTINGS):
            backend: Any = distributed.ProcessGroupNCCL(store, ranks.rank, ranks.size, options)
    else:
        kind, backend = group.BackendType.GLOO, _gloo(store, ranks, own_address)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    ranks.group = group
    ranks.sum(torch.zeros(1, device=device)).item()  # NCCL takes its memory now, before the rest is planned.


def leave(ranks: Ranks) -> None:
    """NCCL waits here for as long as any graph of its collectives exists."""
    group, ranks.group = ranks.group, None
    if group is not None:
        group.shutdown()


def abort(ranks: Ranks) -> None:
    """Ends the kernels that wait for a lost rank at once, and then waits as `leave` does."""
    if (group := ranks.group) is not None:
        group.abort()


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _gloo(store: Any, ranks: Ranks, own_address: str) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return gloo(store, ranks.rank, ranks.size, PATIENCE)
    options = gloo._Options()
    options._timeout = PATIENCE
    options._devices = [gloo.create_device(hostname=own_address)]
    return gloo(store, ranks.rank, ranks.size, options)
