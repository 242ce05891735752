"""An accepted request, and its answer: whole, or as server-sent events."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from graphsafe.engine.outputs import Delta
from graphsafe.errors import InputError
from graphsafe.server.bodies import GenerationBody, StreamOptions
from graphsafe.server.errors import ApiError
from graphsafe.server.settings import MAX_PROMPT_TOKENS

if TYPE_CHECKING:
    from graphsafe.engine.completion import Completion
    from graphsafe.engine.driver import Driver
    from graphsafe.engine.requests import Request

DONE = b"data: [DONE]\n\n"
_QUICK_TOKENS = 2048  # A longer answer is put together on a thread.


class Choice(Protocol):
    def render(self, delta: Delta, *, streamed: bool) -> dict[str, Any]:
        """The route's own fields of a choice. Unless it is streamed, the delta is all that there is."""


def event(body: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def require_token_budget(prompt_tokens: int, field: str) -> None:
    if prompt_tokens > MAX_PROMPT_TOKENS:
        raise InputError(f"the prompts' tokens times n may be {MAX_PROMPT_TOKENS:,} at most", field=field)


@dataclass
class Job:
    body: GenerationBody
    model_name: str
    names: tuple[str, str, str]  # The start of its id, and what OpenAI calls the answer and a chunk.
    requests: list[Request]
    choices: dict[Completion, Choice]
    _generated: int = 0
    _head: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        prefix, whole, chunk = self.names
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": chunk if self.body.stream else whole,
            "created": int(time.time()),
            "model": self.model_name,
        }
        self._indices = {completion: index for index, completion in enumerate(self.choices)}

    async def answer(self, driver: Driver) -> bytes:
        await driver.finish(list(self.choices))
        size = sum(len(it.token_ids) for it in self.choices)
        return self._whole() if size <= _QUICK_TOKENS else await asyncio.to_thread(self._whole)

    async def events(self, driver: Driver) -> AsyncGenerator[tuple[bytes, bool], None]:
        """What to write, and whether it is the last.

        Nothing comes before the first token, which is what benchmarks take the first chunk for.
        """
        options, unfinished = self.body.stream_options or StreamOptions(), len(self.choices)
        async with aclosing(driver.stream(list(self.choices))) as batches:
            async for batch in batches:
                chunks = [self._chunk(*news, options) for news in batch]
                unfinished -= sum(delta.finish_reason is not None for _, delta in batch)
                if options.include_usage and not unfinished:
                    chunks.append(event({**self._head, "choices": [], "usage": self._usage()}))
                yield b"".join(chunks), not unfinished

    def _whole(self) -> bytes:
        choices = [self._choice(it, delta) for it in self.choices if (delta := it.take_delta()) is not None]
        return msgspec.json.encode({**self._head, "choices": choices, "usage": self._usage()})

    def _chunk(self, completion: Completion, delta: Delta, options: StreamOptions) -> bytes:
        chunk = {**self._head, "choices": [self._choice(completion, delta)]}
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return event(chunk)

    def _choice(self, completion: Completion, delta: Delta) -> dict[str, Any]:
        if delta.finish_reason == "error":
            raise ApiError(500, str(completion.stop_reason), code="no_token")
        fields = self.choices[completion].render(delta, streamed=bool(self.body.stream))
        self._generated += len(delta.token_ids)
        choice = {"index": self._indices[completion], "finish_reason": delta.finish_reason, **fields}
        if delta.finish_reason:
            choice["stop_reason"] = completion.stop_reason
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if delta.exit_depths is not None:
            choice["exit_depths"] = delta.exit_depths[: len(delta.token_ids)]
        return choice

    def _usage(self) -> dict[str, Any]:
        prompt_tokens = sum(len(it.prompt.token_ids) for it in self.requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": prompt_tokens + self._generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(it.completions[0].reused or 0 for it in self.requests)
            },
        }
