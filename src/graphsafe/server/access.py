"""Who may call the server: API keys, and the checks that keep other people's web pages out."""

from __future__ import annotations

import hmac
import ipaddress
import re
from contextlib import suppress

from aiohttp import web

from graphsafe.errors import brief
from graphsafe.server.errors import ApiError
from graphsafe.server.settings import Settings

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d*)?")
_PREFLIGHT_SECONDS = "600"


class Access:
    def __init__(self, settings: Settings, *, on_loopback: bool) -> None:
        keys = [settings.api_key] if isinstance(settings.api_key, str) else settings.api_key or ()
        self._keys = [it.encode(errors="surrogateescape") for it in keys]
        self._origins = {it.lower().rstrip("/") for it in settings.allowed_origins}
        self._hosts = {_name_of(it) for it in settings.allowed_hosts}
        self._checks_host = (on_loopback or bool(self._hosts)) and "*" not in self._hosts

    def key_of(self, request: web.Request) -> int | None:
        """Which of the keys it has."""
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        spelled = given.strip().encode(errors="surrogateescape")
        matches = [hmac.compare_digest(spelled, key) for key in self._keys]
        return matches.index(True) if scheme.lower() == "bearer" and any(matches) else None

    def admit(self, request: web.Request, *, needs_key: bool) -> web.Response | None:
        """Raises if it may not go on. Returns the answer to a browser's preflight."""
        if self.key_of(request) is not None:  # No page can have one unless it was given it.
            return None
        # A page can point its own name at this machine, and is then no longer foreign to its browser.
        host, origin = request.headers.get("Host"), request.headers.get("Origin")
        if self._checks_host and host is not None and not self._is_own(_name_of(host)):
            message = f"the host {brief(host)} is not this server's; name it in --allowed-hosts"
            raise ApiError(403, message, code="host_not_allowed")
        is_own_page = self._checks_host and str(origin).lower().partition("://")[2] == str(host).lower()
        if origin is not None and not (is_own_page or self._allows(origin)):
            message = f"pages from {brief(origin)} may not call this server; name it in --allowed-origins"
            raise ApiError(403, message, code="origin_not_allowed")
        if origin and request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
            return _preflight(request)
        if needs_key and self._keys:
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, message, code="invalid_api_key")
        return None

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """To every response, errors and streams included, or the page could not read it."""
        if self._origins:
            response.headers["Vary"] = "Origin"
        if (origin := request.headers.get("Origin")) and self._allows(origin):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After"

    def _allows(self, origin: str) -> bool:
        return "*" in self._origins or origin.lower() in self._origins

    def _is_own(self, name: str) -> bool:
        with suppress(ValueError):
            address = ipaddress.ip_address(name)
            return address.is_loopback or address.is_unspecified or name in self._hosts
        return name in self._hosts or name == "localhost" or name.endswith(".localhost")


def _name_of(host: str) -> str:
    found = _HOST.fullmatch(host.strip().lower())
    return (found[1] or found[2]).rstrip(".") if found else host.lower()


def _preflight(request: web.Request) -> web.Response:
    wanted = re.findall(r"[\w-]+", request.headers.get("Access-Control-Request-Headers", ""), re.ASCII)
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": ", ".join(wanted),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": _PREFLIGHT_SECONDS,
    }
    return web.Response(status=204, headers=headers)
