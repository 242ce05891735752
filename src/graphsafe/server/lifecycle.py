"""Binds, prepares, serves and drains."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from aiohttp import web

from graphsafe.errors import InputError, brief
from graphsafe.server.errors import log
from graphsafe.server.routes import Routes
from graphsafe.server.settings import Settings

if TYPE_CHECKING:
    from graphsafe.engine.llm import LLM

_BACKLOG = 2048
_CLOSING_SECONDS = 2.0
_SWITCH_SECONDS = 0.0002  # With Python's 5 ms, a busy worker thread would keep the GPU waiting.


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is refused at once. It does not listen yet."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda it: it[0] != socket.AF_INET)
        bound = socket.socket(family, kind, protocol)
        try:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except OSError:
            bound.close()
            raise
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {brief(host)}, port {port}: {error}") from None
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(llm: LLM, settings: Settings, bound: socket.socket) -> AsyncIterator[Routes]:
    """On leaving, it takes no more requests, and gives those that are open `drain_seconds` to end."""
    routes = Routes(llm, settings, on_loopback=is_loopback(bound))
    runner = web.AppRunner(
        routes.application(),
        handler_cancellation=True,
        logger=log,
        access_log=None,
        shutdown_timeout=_CLOSING_SECONDS,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, bound, backlog=_BACKLOG).start()
        yield routes
    finally:
        routes.gate.draining = True  # It still listens, so that a balancer's health check gets its answer.
        with suppress(TimeoutError):
            await asyncio.wait_for(routes.gate.idle.wait(), settings.drain_seconds)
        routes.gate.end_open_requests()
        await runner.cleanup()


def serve(llm: LLM, settings: Settings, bound: socket.socket, say: Callable[[str], None]) -> None:
    """Until SIGTERM or Ctrl-C. A second signal cuts the draining short."""

    async def until_signalled() -> None:
        signalled = asyncio.Event()
        async with serving(llm, settings, bound) as routes:

            def on_signal() -> None:
                if signalled.is_set():
                    routes.gate.idle.set()
                signalled.set()

            for number in (signal.SIGTERM, signal.SIGINT):
                with suppress(NotImplementedError):
                    asyncio.get_running_loop().add_signal_handler(number, on_signal)
            gc.collect()
            gc.freeze()  # A full collection of what imports made would stop every stream for half a second.
            say(f"serving {settings.model_name} at {url_of(bound)}/v1")
            await signalled.wait()
            say("draining")

    llm.prepare()
    sys.setswitchinterval(_SWITCH_SECONDS)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Waking its pool costs more than a prompt.
    _allow_many_connections()
    with asyncio.Runner(loop_factory=_event_loop) as runner:
        runner.run(until_signalled())


def _event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def _allow_many_connections() -> None:
    with suppress(ImportError, ValueError, OSError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
