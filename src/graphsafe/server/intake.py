"""Reads a request's body, and finds a place for the work that it brings."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web

from graphsafe.errors import InputError, brief
from graphsafe.server import bodies
from graphsafe.server.errors import ApiError
from graphsafe.server.fields import refuse_unknown
from graphsafe.server.gate import Gate
from graphsafe.server.settings import BODY_SECONDS, MAX_BODY_BYTES

Result = TypeVar("Result")
AnyBody = TypeVar("AnyBody", bound=bodies.Body)
_SMALL_BYTES, _HUGE_BYTES = 4096, 1 << 18


class Intake:
    def __init__(self, gate: Gate, model_name: str) -> None:
        self._gate, self._model_name = gate, model_name
        self._for_huge_bodies = ThreadPoolExecutor(2, thread_name_prefix="graphsafe-huge")

    async def read(self, request: web.Request, shape: type[AnyBody]) -> AnyBody:
        return await self.shaped(request, await self.fields(request), shape)

    async def shaped(self, request: web.Request, fields: dict[str, Any], shape: type[AnyBody]) -> AnyBody:
        def checked() -> AnyBody:
            body = bodies.shaped(fields, shape)
            refuse_unknown(fields, shape.__struct_fields__)
            return body

        body = await self.work(request, checked)
        if body.model:
            self.require_model(body.model)
        return body

    async def fields(self, request: web.Request) -> dict[str, Any]:
        too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                data = await request.read()
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from None
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except (web.RequestPayloadError, ConnectionError):
            raise InputError("the body is cut short, or not encoded as its headers say") from None
        self._gate.reserve(request, 1)
        return await self.work(request, lambda: bodies.parse(data))

    async def work(self, request: web.Request, task: Callable[[], Result]) -> Result:
        """A small body's work costs less than a thread. Huge ones queue, and so delay only each other."""
        if (size := request.content.total_bytes) <= _SMALL_BYTES:
            return task()
        pool = self._for_huge_bodies if size > _HUGE_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(pool, task)

    def require_model(self, name: str) -> None:
        if name != self._model_name:
            message = f"the model {brief(name)} does not exist; this server has {self._model_name!r}"
            raise ApiError(404, message, "model", "model_not_found")
