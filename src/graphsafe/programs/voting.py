"""Self-consistency: reason several times over, and take the answer that comes up most often."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from graphsafe import SamplingParams
from graphsafe.errors import require_integer
from graphsafe.programs.basics import DEFAULTS, Answer, Context, Scored


def final_answer(text: str) -> str:
    """What is boxed, or else the last number, or else the last line."""
    if boxed := re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", text):
        return boxed[-1].strip()
    if numbers := re.findall(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?", text):
        return numbers[-1].replace(",", "")
    return text.strip().rpartition("\n")[2].strip(" .").lower()


async def self_consistency(
    context: Context,
    params: SamplingParams = DEFAULTS,
    *,
    samples: Annotated[int, Meta(ge=1, le=256)] = 8,
    extract: Callable[[str], str] = final_answer,
) -> Answer:
    """A candidate's score is its answer's share of the votes. An empty answer casts none."""
    branches = await context.generate(replace(params, n=require_integer("samples", samples, 1)))
    ballots = [(extract(branch.text), branch) for branch in branches]
    votes = Counter(answer for answer, _ in ballots if answer)
    ballots.sort(key=lambda ballot: -votes[ballot[0]])
    candidates = [Scored(it.text, it.token_ids, votes[answer] / samples) for answer, it in ballots]
    answer, winner = ballots[0]
    return Answer(answer, winner.context, candidates)
