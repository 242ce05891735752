"""Graph of thought: propose several answers, and merge them in pairs until one is left."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from msgspec import Meta

from graphsafe import SamplingParams
from graphsafe.engine.context import Branch
from graphsafe.errors import require_integer
from graphsafe.programs.basics import DEFAULTS, Answer, Context, Scored, map_bounded


async def graph_of_thought(
    context: Context,
    params: SamplingParams | None = None,
    *,
    proposals: Annotated[int, Meta(ge=1, le=256)] = 4,
    instruction: str = "Combine the best of both answers into one.",
) -> Answer:
    """A level's merges run together, and an odd one out goes on to the next. Proposals are not scored."""
    first = await context.generate(replace(params or DEFAULTS, n=require_integer("proposals", proposals, 1)))

    async def merge(level: list[Branch], left: int) -> Branch:
        # On top of the left answer, so that only the right one's text is new to the model.
        question = level[left].context.ask(f"Another answer:\n{level[left + 1].text}\n\n{instruction}")
        (merged,) = await question.generate(replace(params or DEFAULTS, n=1))
        return merged

    level = first
    while len(level) > 1:
        merged = await map_bounded(partial(merge, level), range(0, len(level) - 1, 2), limit=len(level))
        level = merged + level[2 * len(merged) :]
    return Answer(level[0].text, level[0].context, [Scored(it.text, it.token_ids, 0.0) for it in first])
