"""Tree of thought: grow several lines of reasoning a little at a time, and keep those rated best."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from graphsafe import SamplingParams
from graphsafe.engine.context import Branch
from graphsafe.errors import require_integer
from graphsafe.programs.basics import DEFAULTS, Answer, Context, Scored, map_bounded

Small = Annotated[int, Meta(ge=1, le=32)]


async def self_rating(path: Context) -> float:
    """The log-odds that the model itself approves."""
    yes, no = await path.ask("Is the reasoning so far correct? Answer Yes or No.").score(["Yes", "No"])
    return yes - no


async def tree_of_thought(
    context: Context,
    params: SamplingParams | None = None,
    *,
    depth: Small = 3,
    breadth: Small = 3,
    keep: Small = 2,
    thought_tokens: Annotated[int, Meta(ge=1)] = 48,
    rate: Callable[[Context], Awaitable[float]] = self_rating,
) -> Answer:
    """At each of `depth` levels, the `keep` best paths grow `breadth` thoughts. The best is then finished."""
    sizes = {"depth": depth, "breadth": breadth, "keep": keep, "thought_tokens": thought_tokens}
    for name, size in sizes.items():
        require_integer(name, size, 1)
    sampling = replace(params or DEFAULTS)  # The copy has its stop strings as a list.

    async def grow(path: Context, **changes: Any) -> list[Context]:
        if path in ended:
            return [path]
        return [settle(path, it) for it in await path.generate(replace(sampling, **changes))]

    def settle(path: Context, thought: Branch) -> Context:
        """The engine sees one thought at a time, so it misses a stop string that began in an earlier one."""
        earlier, new = path.token_ids[len(context) :], thought.token_ids

        def stop_within(count: int) -> str | None:
            text = context.decode(earlier + new[:count])
            return min((it for it in sampling.stop or () if it in text), key=text.find, default=None)

        if sampling.stop and stop_within(len(new)):
            count = bisect_left(range(len(new)), True, key=lambda it: bool(stop_within(it)))
            ended[cut := path.extend(new[:count])] = stop_within(count)
            return cut
        if thought.finish_reason == "stop":
            ended[thought.context] = thought.stop_reason
        return thought.context

    def scored(path: Context, rating: float) -> Scored:
        tokens, stop = path.token_ids[len(context) :], ended.get(path)
        text = context.decode(tokens[:-1] if isinstance(stop, int) else tokens)
        return Scored(text.partition(stop)[0] if isinstance(stop, str) else text, tokens, rating)

    ended: dict[Context, str | int | None] = {}  # With the stop string or token, if one ended it.
    best, think = [(context, 0.0)], partial(grow, n=breadth, max_tokens=thought_tokens)
    for _ in range(depth):
        grown = await map_bounded(think, [path for path, _ in best])
        paths = list(dict.fromkeys(path for siblings in grown for path in siblings))
        rated = zip(paths, await map_bounded(rate, paths), strict=True)
        best = sorted(rated, key=lambda pair: -pair[1])[:keep]
    (winner,) = await grow(best[0][0], n=1)
    return Answer(scored(winner, 0).text, winner, [scored(*pair) for pair in best])
