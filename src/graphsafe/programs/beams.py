"""Beam search, by the rules and with the option names of transformers."""

from typing import Annotated, Literal

from msgspec import Meta

from graphsafe import SamplingParams
from graphsafe.errors import InputError, require_integer
from graphsafe.programs.basics import DEFAULTS, Answer, Context, Scored, map_bounded


async def beam_search(
    context: Context,
    params: SamplingParams | None = None,
    *,
    num_beams: Annotated[int, Meta(ge=1, le=64)] = 4,
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0,
    early_stopping: bool | Literal["never"] = False,
) -> Answer:
    """Of `params`, only `max_tokens`, `stop_token_ids` and `ignore_eos` apply."""
    params = params or DEFAULTS
    if params.structured_outputs or params.logits_processors or params.stop:
        raise InputError("beam_search cannot follow stop strings, structured_outputs or logits_processors")
    if (params.exit_threshold, params.min_loops, params.max_loops) != (None, None, None):
        raise InputError("beam_search runs at full depth, with no exit_threshold, min_loops or max_loops")
    most = max(1, min(params.max_tokens or context.room, context.room))
    ends = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else context.end_tokens)}
    width = require_integer("num_beams", num_beams, 1) + len(ends)  # Enough that do not end.

    async def grow(beam: tuple[float, list[int]]) -> list[tuple[float, list[int]]]:
        total, tokens = beam
        likeliest = await context.extend(tokens).top_tokens(width)
        return [(total + logprob, [*tokens, token]) for token, logprob in likeliest]

    running: list[tuple[float, list[int]]] = [(0.0, [])]
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, most + 1):
        grown = [beam for beams in await map_bounded(grow, running, num_beams) for beam in beams]
        running = []
        for rank, (total, tokens) in enumerate(sorted(grown, key=lambda beam: -beam[0])):
            if tokens[-1] not in ends and length < most:
                running.append((total, tokens))
            elif rank < num_beams:
                finished.append((total / length**length_penalty, tokens))
        running, finished = running[:num_beams], sorted(finished, key=lambda beam: -beam[0])[:num_beams]
        if not running:
            break
        if len(finished) == num_beams:
            hoped_length = most if early_stopping == "never" and length_penalty > 0 else length
            if early_stopping is True or running[0][0] / hoped_length**length_penalty <= finished[-1][0]:
                break
    beams = [Scored(context.decode(it[:-1] if it[-1] in ends else it), it, score) for score, it in finished]
    return Answer(beams[0].text, context.extend(beams[0].token_ids), beams)
