"""Self-consistency: reason several times over, and take the answer that comes up most often."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Annotated

from msgspec import Meta

from graphsafe import SamplingParams
from graphsafe.errors import require_integer
from graphsafe.programs.basics import DEFAULTS, Answer, Context, Scored

_NUMBER = r"(?:(?<!\w)-)?(?:\d+(?:,\d{3})*(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)"


def final_answer(text: str) -> str:
    """What is boxed, or else the last number, or else the last line."""
    found = re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", text) or re.findall(_NUMBER, text)
    answer = found[-1].strip() if found else text.strip().rpartition("\n")[2].strip(" .").lower()
    if re.fullmatch(_NUMBER, answer) and "/" not in answer:  # So that 1,000 and 1000.0 are one vote.
        return f"{Decimal(answer.replace(',', '')).normalize():f}"
    return answer


async def self_consistency(
    context: Context,
    params: SamplingParams | None = None,
    *,
    samples: Annotated[int, Meta(ge=1, le=256)] = 8,
    extract: Callable[[str], str] = final_answer,
) -> Answer:
    """A candidate's score is its answer's share of the votes. An empty answer casts none."""
    branches = await context.generate(replace(params or DEFAULTS, n=require_integer("samples", samples, 1)))
    ballots = [(extract(branch.text), branch) for branch in branches]
    votes = Counter(answer for answer, _ in ballots if answer)
    ballots.sort(key=lambda ballot: -votes[ballot[0]])
    candidates = [Scored(it.text, it.token_ids, votes[answer] / samples) for answer, it in ballots]
    answer, winner = ballots[0]
    return Answer(answer, winner.context, candidates)
