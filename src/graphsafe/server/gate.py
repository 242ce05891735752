"""What every request passes: checks of access, of the queue and of health, and the shaping of errors."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from graphsafe.server.access import Access
from graphsafe.server.errors import ApiError, as_api_error, log
from graphsafe.server.metrics import Metrics
from graphsafe.server.settings import MAX_SEQUENCES, Settings

if TYPE_CHECKING:
    from graphsafe.engine.driver import Driver

_OPEN_ROUTES = ("/health", "/metrics")
CLIENT_LEFT = 499
_LAST_WORDS_SECONDS = 0.5


class Gate:
    def __init__(self, settings: Settings, access: Access, driver: Driver, metrics: Metrics) -> None:
        self._access = access
        self._settings, self._driver, self._metrics = settings, driver, metrics
        self._places: dict[int, int] = {}  # In the queue, by open request.
        self._deadlines: set[asyncio.Timeout] = set()
        self._taken, self._logged_failure = 0, False
        self.draining = False
        self.idle = asyncio.Event()
        self.idle.set()

    def end_open_requests(self) -> None:
        """Those that wait for the engine hear it from there, so a stream can say so. The rest time out."""
        self._driver.fail_all(_too_late())
        for deadline in self._deadlines:
            deadline.reschedule(asyncio.get_running_loop().time() + _LAST_WORDS_SECONDS)

    def require_health(self) -> None:
        if self._driver.failure:
            raise ApiError(503, str(self._driver.failure), code="engine_failed")
        if self.draining:
            raise ApiError(503, "the server is shutting down", code="shutting_down")

    def reserve(self, request: web.Request, sequences: int) -> None:
        """A program takes one place, and is never refused halfway. Its sequences count against newcomers."""
        if sequences > (most := min(MAX_SEQUENCES, self._settings.max_queue)):
            raise ApiError(400, f"the prompts times n may be {most:,} at most, not {sequences:,}", "n")
        more = sequences - self._places.get(id(request), 0)
        self._require_room(more)
        self._places[id(request)], self._taken = sequences, self._taken + more
        self.idle.clear()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource, started, status = request.match_info.route.resource, time.monotonic(), CLIENT_LEFT
        route = resource.canonical if resource else "unknown"
        try:
            try:
                response = await self._handle(request, handler, route)
            except Exception as error:
                response = as_api_error(error).response()
            with suppress(ConnectionError):  # Here, so that the request is open until its answer has left.
                await response.prepare(request)
                await response.write_eof()
                status = getattr(response, "outcome", response.status)
                await _flush(request)
            return response
        finally:
            self._leave(request)
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.monotonic() - started)

    async def _handle(self, request: web.Request, handler: Handler, route: str) -> web.StreamResponse:
        if (preflight := self._access.admit(request, needs_key=route not in _OPEN_ROUTES)) is not None:
            return preflight
        if request.method == "POST":
            self.require_health()
            self._require_room(1)
            self.reserve(request, 0)  # A body that is still on its way takes nobody's place.
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                return await handler(request)
        except TimeoutError:
            if deadline.expired():
                raise _too_late() from None
            raise
        finally:
            self._deadlines.discard(deadline)

    def _require_room(self, more: int) -> None:
        if more and max(self._taken, self._driver.unfinished) + more > self._settings.max_queue:
            message = f"the queue is full: it holds {self._settings.max_queue:,} sequences"
            raise ApiError(429, message, code="queue_full")

    def _leave(self, request: web.Request) -> None:
        self._taken -= self._places.pop(id(request), 0)
        if not self._places:
            self.idle.set()
        if self._driver.failure and not self._logged_failure:
            self._logged_failure = True
            log.error("the engine failed, and the server must be restarted", exc_info=self._driver.failure)


async def _flush(request: web.Request) -> None:
    """A write returns while its end is still in the event loop's buffer, which an exit would lose."""
    transport = request.transport
    if transport and transport.get_write_buffer_size():
        transport.set_write_buffer_limits(0)
        await request.writer.drain()


def _too_late() -> ApiError:
    return ApiError(503, "the server shut down before it finished", code="shutting_down")
