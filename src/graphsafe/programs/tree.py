"""Tree of thought: grow several lines of reasoning a little at a time, and keep those rated best."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from graphsafe import SamplingParams
from graphsafe.errors import require_integer
from graphsafe.programs.basics import DEFAULTS, Answer, Context, Scored, map_bounded

Small = Annotated[int, Meta(ge=1, le=32)]


async def self_rating(path: Context) -> float:
    """The log-odds that the model itself approves."""
    yes, no = await path.ask("Is the reasoning so far correct? Answer Yes or No.").score(["Yes", "No"])
    return yes - no


async def tree_of_thought(
    context: Context,
    params: SamplingParams = DEFAULTS,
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

    def has_ended(path: Context) -> bool:
        return len(path) > len(context) and path.token_ids[-1] in context.end_tokens

    async def grow(path: Context) -> list[Context]:
        if has_ended(path):
            return [path]
        thinking = replace(params, n=breadth, max_tokens=thought_tokens)
        return [branch.context for branch in await path.generate(thinking)]

    def scored(path: Context, rating: float) -> Scored:
        tokens = path.token_ids[len(context) :]
        return Scored(context.decode(tokens), tokens, rating)

    best = [(context, 0.0)]
    for _ in range(depth):
        grown = await map_bounded(grow, [path for path, _ in best])
        paths = list(dict.fromkeys(path for siblings in grown for path in siblings))
        rated = zip(paths, await map_bounded(rate, paths), strict=True)
        best = sorted(rated, key=lambda pair: -pair[1])[:keep]
    winner = best[0][0]
    if not has_ended(winner):
        winner = (await winner.generate(replace(params, n=1)))[0].context
    return Answer(scored(winner, 0).text, winner, [scored(*pair) for pair in best])
