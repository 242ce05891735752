"""What sharing a context gains, and what HTTP costs. Each is timed against its alternative in one run."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import aiohttp

from graphsafe.bench.catalog import Job
from graphsafe.bench.generation import at_full_depth
from graphsafe.bench.made_up_tokenizer import options_with_tokenizer
from graphsafe.bench.results import Row
from graphsafe.bench.server_process import client_for, read_events, running_server
from graphsafe.bench.soak import LONGEST_REQUEST, soak
from graphsafe.bench.subject import Subject
from graphsafe.bench.timing import in_turns
from graphsafe.bench.workloads import WORKLOADS, Workload
from graphsafe.engine.llm import LLM
from graphsafe.engine.params import SamplingParams
from graphsafe.errors import InputError

_BRANCHES, _CONTEXT_TOKENS, _BRANCH_TOKENS = 16, 2000, 64


def branches(subject: Subject, job: Job) -> Iterator[Row]:
    subject.require_context(job, Workload("ms", _BRANCHES, _CONTEXT_TOKENS, _BRANCH_TOKENS))
    params = SamplingParams(
        n=_BRANCHES, max_tokens=_BRANCH_TOKENS, temperature=1, ignore_eos=True, **subject.full_depth
    )

    def run(llm: LLM) -> tuple[float, int]:
        computed = [llm.stats().prefill_tokens]

        async def milliseconds() -> float:
            context = llm.context(subject.prompts(1, _CONTEXT_TOKENS)[0])
            started = time.perf_counter()
            await context.generate(params)
            seconds = time.perf_counter() - started
            computed.append(llm.stats().prefill_tokens)
            return seconds * 1e3

        (value,) = in_turns(job, lambda: asyncio.run(milliseconds()))
        return value, computed[-1] - computed[-2]

    shared, apart = run(subject.engine()), run(subject.engine(enable_prefix_caching=False))
    yield Row("branches", "ms", shared[0], {"sharing off": apart[0]})
    yield Row("branches", "prompt tokens", shared[1], {"sharing off": apart[1]})


def soak_server(subject: Subject, job: Job) -> Iterator[Row]:
    subject.require_context(job, LONGEST_REQUEST)
    address, _ = _server(subject)
    notes = asdict(asyncio.run(soak(address, subject.checkpoint.config.vocab_size)))
    failures = notes.pop("failures")
    yield Row("soak", "failures", len(failures), notes=notes)
    if failures:
        raise InputError(f"{len(failures)} requests of the soak failed, and the first was {failures[0]}")


def over_http(subject: Subject, job: Job) -> Iterator[Row]:
    """Both engines are loaded at once, and take turns."""
    subject.require_context(job, WORKLOADS["latency"])
    address, options = _server(subject)

    async def connect() -> aiohttp.ClientSession:
        return client_for(address)

    with LLM(**options) as llm, asyncio.Runner() as runner:
        client = runner.run(connect())
        stream_all = partial(_stream_all, client, subject.full_depth)
        ways = (lambda *work: runner.run(stream_all(*work))), at_full_depth(llm, subject)
        try:
            for name in ("latency", "throughput"):
                workload = WORKLOADS[name]
                served, direct = in_turns(
                    job, *(partial(workload.measure, it, subject.prompts) for it in ways)
                )
                yield Row(f"streamed {name}", workload.unit, served, {"LLM.generate": direct})
        finally:
            runner.run(client.close())


def _server(subject: Subject) -> tuple[str, dict[str, Any]]:
    """Its address, and the options that it was started with."""

    @contextmanager
    def start() -> Iterator[tuple[str, dict[str, Any]]]:
        with running_server(options := options_with_tokenizer(subject)) as address:
            yield address, options

    return subject.hold("server", start)


async def _stream_all(
    client: aiohttp.ClientSession, options: dict[str, Any], prompts: list[list[int]], new_tokens: int
) -> None:
    async def stream(prompt: list[int]) -> None:
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "repetition_penalty": 1}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        async with client.post("/v1/completions", json=body | options) as response:
            usage = (await read_events(response))[-1]["usage"]
        if usage["completion_tokens"] != new_tokens:
            raise RuntimeError(f"{new_tokens} tokens were asked for, and the usage is {usage}")

    await asyncio.gather(*map(stream, prompts))
