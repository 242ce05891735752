"""Device work whose results are on their way to the host."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from graphsafe.engine.completion import Completion, Ranking
from graphsafe.engine.plans import Exit, Row
from graphsafe.engine.speculation import Speculator
from graphsafe.kernels.loops import EXITED
from graphsafe.kernels.plan import ALL_BANNED, NO_TOKEN, NOT_FINITE

Ranked = tuple[Tensor, Tensor]
_CAUSES = {
    NOT_FINITE: "the model's logits hold NaN or infinity",
    ALL_BANNED: "every token is banned, by a mask, a logits processor or logit_bias",
}


class Mark(Protocol):
    """A point in the device's work, as a CUDA event is."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


@dataclass
class Launched:
    sampled: list[tuple[int, Row[Completion]]] = field(default_factory=list)  # With its first token's index.
    tokens: Tensor | None = None
    ranked: Ranked | None = None
    prompts: list[tuple[Completion, int, int, Ranked]] = field(default_factory=list)
    held: dict[Completion, tuple[Row[Completion], Tensor]] = field(default_factory=dict)  # With its logits.
    watched: list[Exit] = field(default_factory=list)
    voided: list[Completion] = field(default_factory=list)  # Those whose tokens `deliver` threw away.
    progress: Tensor | None = None
    done: Mark | None = None

    def is_done(self) -> bool:
        return self.done is None or self.done.query()

    def deliver(self, speculator: Speculator | None) -> list[Completion]:
        """Wait for it, and hand its tokens to the completions that still want them. Returns one for each."""
        if self.done is not None:
            self.done.synchronize()
        if self.progress is not None:
            progress = self.progress.tolist()
            for left in self.watched:
                left.loops = max(0, EXITED + 1 - progress[left.slot])
        for completion, position, count, ranked in self.prompts:
            completion.add_prompt_rankings(position, _rankings(ranked)[:count])
        tokens = [] if self.tokens is None else self.tokens.tolist()
        rankings, delivered = self.ranked and _rankings(self.ranked), []
        for first, row in self.sampled:
            owner, count = row.sequence, 1
            if owner.finish_reason is not None:
                continue
            if row.tentative or row.exit:
                most = row.size
                count = most - tokens[first : first + most].count(NO_TOKEN)
                owner.take_back(most - count)
                if speculator and row.tentative:
                    speculator.observe(owner, most - 1, count - 1)
            if owner.void or (tokens[first] == NOT_FINITE and owner.retry_if_borrowed()):
                owner.unread -= count
                self.voided.append(owner)
                continue
            for index in range(first, first + count):
                if tokens[index] < 0:
                    owner.end_unsampled(_CAUSES[tokens[index]])
                else:
                    owner.add_token(tokens[index], rankings[index] if rankings else None, row.exit)
                delivered.append(owner)
                if owner.finish_reason is not None:
                    break
            if speculator and owner.finish_reason is not None:
                speculator.note_end(owner)
        return delivered


def _rankings(ranked: Ranked) -> list[Ranking]:
    rows = zip(ranked[0].tolist(), ranked[1].tolist(), strict=True)
    return [Ranking(logprobs[0], integers[0], logprobs[1:], integers[1:]) for logprobs, integers in rows]
