"""What the scheduler and its prefix cache cost the host, with no model behind them."""

import random
import time
from collections.abc import Iterator
from functools import partial

from graphsafe.bench.catalog import Job
from graphsafe.bench.results import Row
from graphsafe.bench.timing import in_turns
from graphsafe.engine.limits import Limits
from graphsafe.engine.plans import Sequence
from graphsafe.engine.scheduler import Scheduler

_REQUESTS, _PROMPT_TOKENS, _NEW_TOKENS, _VOCAB_SIZE = 500, 128, 32, 50_000
_FAMILY = 8  # How many prompts share each prefix.
# Every slot can run, and the cache is soon full, so that both sizes pay for evictions.
_LIMITS = Limits(pages=1024, slots=64, step_tokens=2048, max_length=4096, shares=True)


def tenfold(_: object, job: Job) -> Iterator[Row]:
    def milliseconds(count: int, shared_tokens: int) -> float:
        sequences, scheduler = requests(count, _PROMPT_TOKENS, shared_tokens), Scheduler[Sequence](_LIMITS)
        started = time.perf_counter()
        for _ in steps(scheduler, sequences):
            pass
        return (time.perf_counter() - started) * 1e3

    for kind, shared in (("distinct prompts", 0), ("shared prefixes", _PROMPT_TOKENS * 3 // 4)):
        runs = (partial(milliseconds, count, shared) for count in (_REQUESTS, 10 * _REQUESTS))
        few, many = in_turns(job, *runs, warm_ups=0)
        yield Row(f"{10 * _REQUESTS:,} {kind}", "ms", many, {f"{_REQUESTS:,} of them": few})


def requests(count: int, length: int, shared_tokens: int, new_tokens: int = _NEW_TOKENS) -> list[Sequence]:
    draw = partial(random.Random(0).choices, range(_VOCAB_SIZE))
    stems = [draw(k=shared_tokens) for _ in range(0, count, _FAMILY)]
    prompts = (stems[index // _FAMILY] + draw(k=length - shared_tokens) for index in range(count))
    return [Sequence(prompt, length + new_tokens) for prompt in prompts]


def steps(scheduler: Scheduler[Sequence], sequences: list[Sequence]) -> Iterator[None]:
    """Adds them all at once. As in the engine, a step's tokens arrive after the next one is planned."""
    for sequence in sequences:
        scheduler.add(sequence)
    in_flight: list[Sequence] = []
    while scheduler.running or scheduler.waiting:
        due, in_flight = in_flight, [row.sequence for row in scheduler.plan().rows if row.samples]
        for sequence in due:
            sequence.token_ids.append(sequence.token_ids[-_FAMILY])
            sequence.unread -= 1
            if len(sequence.token_ids) == sequence.max_length:
                scheduler.remove(sequence)
        yield
