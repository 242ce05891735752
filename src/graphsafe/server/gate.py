"""What every request passes: the key, the queue's limit, the server's health, and the shaping of errors."""

from __future__ import annotations

import asyncio
import hmac
import time
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from graphsafe.server.errors import ApiError, as_api_error, log
from graphsafe.server.metrics import Metrics
from graphsafe.server.settings import MAX_SEQUENCES, Settings

if TYPE_CHECKING:
    from graphsafe.engine.driver import Driver

_OPEN_ROUTES = ("/health", "/metrics")
_CLIENT_LEFT = 499


class Gate:
    def __init__(self, settings: Settings, driver: Driver, metrics: Metrics) -> None:
        self._settings, self._driver, self._metrics = settings, driver, metrics
        self._places: dict[int, int] = {}  # In the queue, by open request.
        self._taken, self._logged_failure = 0, False
        self.draining = False
        self.idle = asyncio.Event()
        self.idle.set()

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
        if more and max(self._taken, self._driver.unfinished) + more > self._settings.max_queue:
            message = f"the queue is full: it holds {self._settings.max_queue:,} sequences"
            raise ApiError(429, message, code="queue_full")
        self._places[id(request)], self._taken = sequences, self._taken + more
        self.idle.clear()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource, started, status = request.match_info.route.resource, time.monotonic(), _CLIENT_LEFT
        route = resource.canonical if resource else "unknown"
        try:
            try:
                if route not in _OPEN_ROUTES:
                    self._require_key(request)
                if request.method == "POST":
                    self.require_health()
                    self.reserve(request, 1)
                response = await handler(request)
            except Exception as error:
                response = as_api_error(error).response()
            status = response.status
            return response
        finally:
            self._leave(request)
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.monotonic() - started)

    def _require_key(self, request: web.Request) -> None:
        if (key := self._settings.api_key) is None:
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        spelled = (it.encode(errors="surrogateescape") for it in (given.strip(), key))
        if scheme.lower() != "bearer" or not hmac.compare_digest(*spelled):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")

    def _leave(self, request: web.Request) -> None:
        self._taken -= self._places.pop(id(request), 0)
        if not self._places:
            self.idle.set()
        if self._driver.failure and not self._logged_failure:
            self._logged_failure = True
            log.error("the engine failed, and the server must be restarted", exc_info=self._driver.failure)
