"""A server in a process of its own, on loopback, and a client for it."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from graphsafe.errors import InputError


@contextmanager
def running_server(options: Mapping[str, Any]) -> Iterator[str]:
    """Yields its address. `options` are those of `LLM`."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-c", "from graphsafe.cli import main; main()", "serve", "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            line = ""
            for line in process.stderr:
                if found := re.search(r"serving .* at (\S+)/v1$", line):
                    break
            else:
                raise InputError(f"the server did not start: {line.strip()}")
            errors = (it for it in process.stderr if not it.startswith("graphsafe: "))
            forwarder = threading.Thread(target=sys.stderr.writelines, args=(errors,))
            forwarder.start()
            try:
                yield found[1]
            finally:
                process.terminate()
                forwarder.join()
        finally:
            process.terminate()


def client_for(address: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        address, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    )


async def read_events(response: aiohttp.ClientResponse) -> list[Any]:
    """Of a stream that ends as it should."""
    *events, last, _ = (await response.read()).split(b"\n\n") if response.ok else (b"", b"")
    if last != b"data: [DONE]":
        raise RuntimeError(f"a stream with status {response.status} ended with {last!r}")
    return [json.loads(event.removeprefix(b"data: ")) for event in events]


async def read_metrics(client: aiohttp.ClientSession) -> dict[str, float]:
    """By name and the last label's value, summed over the other labels."""
    async with client.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    totals: dict[str, float] = {}
    for sample in (sample for family in families for sample in family.samples):
        name = " ".join([sample.name.removeprefix("graphsafe_"), *list(sample.labels.values())[-1:]])
        totals[name] = totals.get(name, 0) + sample.value
    return totals
