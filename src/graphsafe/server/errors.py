"""Every failure as OpenAI shapes it. Clients retry 408, 409, 429 and 5xx, so bad input is none of those."""

import logging
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from graphsafe.errors import EngineError, InputError, TooLongError

log = logging.getLogger("graphsafe.server")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def _is_not_about_malformed_http(record: logging.LogRecord) -> bool:
    """aiohttp would log a traceback that quotes the bytes, which may be a key or a prompt."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], (HttpProcessingError, web.RequestPayloadError))
    )


log.addFilter(_is_not_about_malformed_http)


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> web.Response:
        response = json_response(self.body(), self.status)
        response.headers.update(_HEADERS.get(self.status, {}))
        return response


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        message, field = str(error), error.field
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        return ApiError(400, message if not field or field in message else f"{field}: {message}", field, code)
    if isinstance(error, web.HTTPException):
        return ApiError(error.status, error.reason)
    if isinstance(error, EngineError):
        return ApiError(500, str(error), code="engine_failed")
    log.error("a request failed", exc_info=error)
    return ApiError(500, f"the request failed with {type(error).__name__}; the server's log has the details")
