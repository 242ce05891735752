"""What the programs are made of."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from graphsafe.engine.context import Context
from graphsafe.engine.params import SamplingParams
from graphsafe.errors import require_integer

Item = TypeVar("Item")
Result = TypeVar("Result")
DEFAULTS = SamplingParams(max_tokens=256)


@dataclass(frozen=True)
class Scored:
    text: str
    token_ids: list[int]
    score: float


@dataclass(frozen=True)
class Answer:
    text: str
    context: Context  # The one that ends in the answer.
    candidates: list[Scored]  # What it was chosen or made from, best first.


async def map_bounded(
    function: Callable[[Item], Awaitable[Result]], items: Iterable[Item], limit: int = 64
) -> list[Result]:
    """Await `function` of each item, at most `limit` at once, and return the results in order.

    The first failure cancels the calls that are running, starts no more, and is raised as it is.
    """
    require_integer("limit", limit, 1)
    tasks: list[asyncio.Future[Result]] = []
    running: set[asyncio.Future[Result]] = set()
    ended: asyncio.Queue[asyncio.Future[Result]] = asyncio.Queue()

    async def until_fewer_than(count: int) -> None:
        while len(running) >= count or not ended.empty():
            running.remove(task := await ended.get())
            task.result()

    try:
        for item in items:
            tasks.append(asyncio.ensure_future(function(item)))
            tasks[-1].add_done_callback(ended.put_nowait)
            running.add(tasks[-1])
            await until_fewer_than(limit)
        await until_fewer_than(1)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return [task.result() for task in tasks]
