"""What sharing a context gains, and what HTTP costs. Each is timed against its alternative in one run."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import aiohttp

from graphsafe.bench.comparison import WARM_UPS, Comparison, in_turns
from graphsafe.bench.server_process import client_for, read_events, running_server
from graphsafe.bench.soak import Report, soak
from graphsafe.bench.suite import generate_greedily
from graphsafe.bench.workloads import WORKLOADS, Prompts, random_prompts
from graphsafe.engine.llm import LLM
from graphsafe.engine.params import SamplingParams
from graphsafe.errors import InputError
from graphsafe.models.checkpoint import Checkpoint

_BRANCHES, _CONTEXT_TOKENS, _BRANCH_TOKENS = 16, 2000, 64


def measure(cases: Sequence[str], options: dict[str, Any], repeats: int) -> Iterator[Comparison | Report]:
    vocab_size = Checkpoint(options["model"]).config.vocab_size
    if "branches" in cases:
        yield from _branches(options, random_prompts(vocab_size), repeats)
    if "http" in cases or "soak" in cases:
        with running_server(options) as address:
            if "soak" in cases:  # First, since it reports the server's counters.
                yield (report := asyncio.run(soak(address, vocab_size)))
                if report.failures:
                    raise InputError(f"{len(report.failures)} requests of the soak failed")
            if "http" in cases:
                yield from _over_http(address, options, random_prompts(vocab_size), repeats)


def _branches(options: dict[str, Any], prompts: Prompts, repeats: int) -> Iterator[Comparison]:
    params = SamplingParams(n=_BRANCHES, max_tokens=_BRANCH_TOKENS, temperature=1, ignore_eos=True)

    async def milliseconds(llm: LLM) -> float:
        context = llm.context(prompts(1, _CONTEXT_TOKENS)[0])
        started = time.perf_counter()
        await context.generate(params)
        return (time.perf_counter() - started) * 1e3

    def run(*, shares: bool) -> tuple[float, int]:
        with LLM(**options, enable_prefix_caching=shares) as llm:
            runs = [asyncio.run(milliseconds(llm)) for _ in range(WARM_UPS + repeats)]
            return statistics.median(runs[WARM_UPS:]), llm.stats().prefill_tokens // len(runs)

    shared, apart = run(shares=True), run(shares=False)
    yield Comparison("branches", "ms", shared[0], "sharing off", apart[0])
    yield Comparison("branches", "prompt tokens", shared[1], "sharing off", apart[1])


def _over_http(address: str, options: dict[str, Any], prompts: Prompts, repeats: int) -> Iterator[Comparison]:
    """Both engines are loaded at once, and take turns."""

    async def connect() -> aiohttp.ClientSession:
        return client_for(address)

    with LLM(**options) as llm, asyncio.Runner() as runner:
        client = runner.run(connect())
        try:
            for name in ("latency", "throughput"):
                served, direct = in_turns(
                    repeats,
                    partial(
                        WORKLOADS[name].measure, lambda *job: runner.run(_stream_all(client, *job)), prompts
                    ),
                    partial(WORKLOADS[name].measure, partial(generate_greedily, llm), prompts),
                )
                yield Comparison(f"streamed {name}", WORKLOADS[name].unit, served, "LLM.generate", direct)
        finally:
            runner.run(client.close())


async def _stream_all(client: aiohttp.ClientSession, prompts: list[list[int]], new_tokens: int) -> None:
    async def stream(prompt: list[int]) -> None:
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "repetition_penalty": 1}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        async with client.post("/v1/completions", json=body) as response:
            usage = (await read_events(response))[-1]["usage"]
        if usage["completion_tokens"] != new_tokens:
            raise RuntimeError(f"{new_tokens} tokens were asked for, and the usage is {usage}")

    await asyncio.gather(*map(stream, prompts))
