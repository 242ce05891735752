"""The sockets between the first rank and each other: one for orders, and one that only tells of an end.

A collective cannot do either job. It times out when idle, and NCCL's never hears of a death.
"""

from __future__ import annotations

import hmac
import ipaddress
import os
import socket
import struct
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from graphsafe.engine.ranks.launch import Launch

_LENGTH, _GREETING = struct.Struct("<Q"), struct.Struct("<32sH?")
_POLL_SECONDS, _GREETING_SECONDS = 0.1, 5.0
# The kernel answers these probes however busy a process is. So a host that is gone shows in five seconds.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 4}
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _let_go() -> None:
    """A forked child that held them would hide its parent's death."""
    for connection in _sockets:
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)


def encode(message: Any) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=lambda number: number.item())
    return _LENGTH.pack(len(body)) + body


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self.own_address = connection, connection.getsockname()[0].removeprefix("::ffff:")
        _sockets.add(connection)
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, encoded: bytes) -> None:
        self._socket.sendall(encoded)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(_read(self._socket, _LENGTH.size))
        return msgspec.msgpack.decode(_read(self._socket, length))

    def close(self) -> None:
        """It also wakes a thread that waits on it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Ending(NamedTuple):
    reason: str
    is_refusal: bool = False  # Of the user's input.


class Peer(NamedTuple):
    orders: Link
    lifeline: Link

    def wait_for_end(self) -> Ending | None:
        """None if it ended without a word."""
        try:
            return Ending(*self.lifeline.receive())
        except OSError:
            return None

    def close(self, ending: Ending | None = None) -> None:
        if ending:
            with suppress(OSError):
                self.lifeline.send(encode(ending))
        self.lifeline.close()
        self.orders.close()


def listen(host: str) -> socket.socket:
    """On any free port. A host's own name may resolve to loopback there, so only `localhost` is taken to."""
    with suppress(ValueError):
        if (address := ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)).is_loopback:
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            return socket.create_server((str(address), 0), family=family)
    both = socket.has_dualstack_ipv6()
    return socket.create_server(
        ("", 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
    )


def connect(launch: Launch) -> Peer:
    def link(is_lifeline: bool) -> Link:
        connection = socket.create_connection((launch.host, launch.port), _GREETING_SECONDS)
        connection.sendall(_GREETING.pack(launch.secret.encode(), launch.rank, is_lifeline))
        return Link(connection)

    return Peer(link(False), link(True))


def accept(listener: socket.socket, launch: Launch, meanwhile: Callable[[list[int]], None]) -> list[Peer]:
    """The ranks from 1 on. Whoever lacks the secret is dropped. `meanwhile` is told who is missing."""
    links: dict[tuple[int, bool], Link] = {}
    listener.settimeout(_POLL_SECONDS)
    while len(links) < 2 * (launch.size - 1):
        meanwhile([rank for rank in range(1, launch.size) if (rank, True) not in links])
        with suppress(OSError), listener.accept()[0] as connection:
            connection.settimeout(_GREETING_SECONDS)
            secret, rank, is_lifeline = _GREETING.unpack(_read(connection, _GREETING.size))
            if hmac.compare_digest(secret, launch.secret.encode()):
                links[rank, is_lifeline] = Link(connection.dup())
    return [Peer(links[rank, False], links[rank, True]) for rank in range(1, launch.size)]


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the other rank closed its connection")
        rest = rest[count:]
    return data
