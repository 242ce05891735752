"""A server on a real socket, in a thread of the test's process."""

import asyncio
import http.client
import json
import socket
import threading
import time
from contextlib import contextmanager
from unittest import mock

from graphsafe.engine.requests import Reception
from graphsafe.programs.loading import BUILT_IN, find_program
from graphsafe.server import lifecycle
from graphsafe.server.settings import Settings


class Served:
    def __init__(self, llm, programs=(), **settings):
        programs = {it.name: it for it in map(find_program, [*BUILT_IN, *map(str, programs)])}
        self.llm, self._settings = llm, Settings("m", programs=programs, **{"drain_seconds": 0, **settings})
        self._socket, self._ready = lifecycle.bind("127.0.0.1", 0), threading.Event()
        self.url, self.address = lifecycle.url_of(self._socket), self._socket.getsockname()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    async def _serve(self):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        async with lifecycle.serving(self.llm, self._settings, self._socket):
            self._ready.set()
            await self._stop.wait()

    def __enter__(self):
        self._thread.start()
        assert self._ready.wait(60)
        return self

    def __exit__(self, *error):
        if self._thread.is_alive():
            self.stop()
        self._thread.join()

    def stop(self):
        self._loop.call_soon_threadsafe(self._stop.set)

    def client(self, api_key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=60)

    def call(self, route, body=None, **headers):
        """The status, and the body: parsed if it is JSON."""
        return call(self.address, route, body, **headers)

    def open(self, route, body):
        """A socket that has sent the request, and reads nothing unless the test does."""
        data, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(60)
        connection.connect(self.address)
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    @contextmanager
    def saying(self, text):
        """Makes the model write this text or these ids and end, through the real sampler."""
        ids = (
            self.llm.get_tokenizer().encode(text, add_special_tokens=False) if isinstance(text, str) else text
        )
        script, real = [*ids, 2], Reception.resolve

        def force(tokens, logits):
            logits[script[len(tokens)]] = 1e4
            return logits

        def resolve(reception, given):
            params = real(reception, given)
            params.logits_processors = [force]
            return params

        with mock.patch.object(Reception, "resolve", resolve):
            yield


def call(address, route, body=None, **headers):
    connection = http.client.HTTPConnection(*address, timeout=60)
    try:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", route, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("Content-Type") else text
    finally:
        connection.close()


def events_of(text):
    *events, done, nothing = text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
