"""One of a request's `n` completions: what it has produced, and whether that ends it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

from graphsafe.engine.detokenizer import Detokenizer
from graphsafe.engine.grammars import Guide
from graphsafe.engine.outputs import CompletionOutput, Delta, Logprob, Logprobs
from graphsafe.engine.params import SamplingParams
from graphsafe.engine.plans import Exit, Looping, Sequence
from graphsafe.engine.stop_rules import StopRule
from graphsafe.engine.tokenizer import Tokenizer
from graphsafe.errors import InputError

_STREAMED: Logprobs = {}


class Ranking(NamedTuple):
    """How the model rated a token, and the tokens that it rated highest."""

    logprob: float
    rank: int
    top_logprobs: list[float]
    top_tokens: list[int]


class Completion(Sequence):
    def __init__(
        self,
        prompt_ids: list[int],
        params: SamplingParams,
        *,
        index: int,
        seed: int,
        max_length: int,
        end_tokens: frozenset[int],
        tokenizer: Tokenizer | None,
        variant: Hashable = 0,
        branch_points: tuple[int, ...] = (),
        guide: Guide | None = None,
        scored_from: int = 1,
        looping: Looping | None = None,
        opens_reply: bool = False,
        stop_rule: StopRule | None = None,
    ) -> None:
        guided = bool(guide or params.logits_processors)
        super().__init__(list(prompt_ids), max_length, variant, branch_points, guided, looping)
        self.params, self.index, self.seed, self.prompt_length = params, index, seed, len(prompt_ids)
        self.guide = guide
        self.changes: dict[Completion, None] | None = None  # Where an asyncio caller looks for news.
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.prompt_logprobs: list[Logprobs | None] | None = None
        if params.prompt_logprobs is not None and index == 0:
            self.prompt_logprobs = [None] * scored_from
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self.stop_rule = stop_rule
        self._tokenizer, self._opens_reply, self._streamed_end = tokenizer, opens_reply, False
        self._stop_tokens = frozenset(params.stop_token_ids or ())
        ignores_ends = params.ignore_eos and not guide  # A grammar has no way to go on past one.
        self._end_tokens = self._stop_tokens if ignores_ends else self._stop_tokens | end_tokens
        self.stop_reason: str | int | None = None
        # It got NaN from state that it had borrowed, and tries once more with none. It is void
        # until the steps that were launched with that state have been read.
        self.retrying = self.void = False
        self._scored_from = scored_from
        self._streamed_text, self._streamed_tokens = 0, self.prompt_length

    @property
    def reusable(self) -> int:
        """A token that is still to be scored needs the logits of the one before it."""
        if self.retrying:
            return 0
        if self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length:
            return len(self.prompt_logprobs) - 1
        return super().reusable

    @property
    def has_streamed(self) -> bool:
        return self._streamed_tokens > self.prompt_length

    @cached_property
    def processors(self) -> list[tuple[Callable[..., Any], bool]]:
        """Each logits processor, and whether it takes the prompt's ids."""
        return [(it, _takes_prompt(it)) for it in self.params.logits_processors or ()]

    def note_change(self) -> None:
        if self.changes is not None:
            self.changes[self] = None

    def fail(self, error: Exception) -> None:
        self.error, self.finish_reason = error, "error"

    def end_unsampled(self, cause: str) -> None:
        """Its logits gave no token. That ends it alone, and what it computed is not to be trusted."""
        self.finish_reason, self.stop_reason, self.cacheable = "error", cause, False

    def retry_if_borrowed(self) -> bool:
        """After NaN. Within a step, NaN spreads to earlier tokens too, so it may be another prompt's."""
        if not self.borrowed or len(self.token_ids) > self.given:
            return False
        self.retrying, self.void, self.cacheable = True, True, False
        if self.prompt_logprobs is not None and len(self.token_ids) == self.prompt_length:
            del self.prompt_logprobs[self._scored_from :]
        return True

    def add_token(self, token: int, ranking: Ranking | None, left: Exit | None = None) -> None:
        if self.retrying:  # So the fault was in what it borrowed, which must leave the cache when it ends.
            self.retrying, self.reused = False, 0
        if self.logprobs is not None and ranking is not None:
            entry = self._entry(token, ranking, self.params.logprobs)
            # Not an append: an interrupt may have left an entry whose token was never added.
            self.logprobs[len(self.token_ids) - self.prompt_length :] = [entry]
        if looping := self.looping:
            looping.exits[len(self.token_ids) - self.prompt_length :] = [left.loops if left else looping.most]
        self.token_ids.append(token)
        self.unread -= 1
        self.check_finished()

    def add_prompt_rankings(self, first_position: int, rankings: list[Ranking]) -> None:
        assert self.prompt_logprobs is not None
        for position, ranking in enumerate(rankings, first_position):
            if position == len(self.prompt_logprobs):  # A preempted prompt is scored again.
                entry = self._entry(self.token_ids[position], ranking, self.params.prompt_logprobs)
                self.prompt_logprobs.append(entry)

    def check_finished(self) -> None:
        last = self.token_ids[-1]
        reason = "length" if len(self.token_ids) >= self.max_length else None
        if self.guide:
            try:
                self.guide.read(self.token_ids)
            except InputError as error:
                self.fail(error)
                return
            reason = "stop" if self.guide.complete else reason
        if self._ends_on_token():
            self.stop_reason = last if last in self._stop_tokens else None
            reason = "stop"
        if (
            self.params.stop
            and (detokenizer := self._read_text(final=reason is not None))
            and detokenizer.stop
        ):
            self.stop_reason, reason = detokenizer.stop, "stop"
        self.finish_reason = reason

    def take_delta(self) -> Delta | None:
        """What is new since the last call, or None if nothing is."""
        if self.error:
            raise self.error
        first, end = self._streamed_tokens, len(self.token_ids)
        if first == end and (self._streamed_end or self.finish_reason != "error"):
            return None
        text, final = "", self.finish_reason is not None
        if detokenizer := self._read_text(final=final):
            text = (detokenizer.text if final else detokenizer.safe_text)[self._streamed_text :]
        delta = Delta(text)
        delta.completion, delta.finish_reason = self.index, self.finish_reason
        delta.token_ids = self.token_ids[first:]
        delta.logprobs = None if self.logprobs is None else self.logprobs[first - self.prompt_length :]
        delta.exit_depths = self._exit_depths(first)
        self._streamed_text, self._streamed_tokens, self._streamed_end = (
            self._streamed_text + len(text),
            end,
            final,
        )
        if self.logprobs:  # A stream has no other use for them, and they are large.
            self.logprobs[first - self.prompt_length :] = [_STREAMED] * (end - first)
        return delta

    def scored_logprob(self) -> float:
        scored = zip(self.prompt_logprobs or (), self.token_ids, strict=False)
        return sum((entry[token].logprob for entry, token in scored if entry), 0.0)

    def output(self) -> CompletionOutput:
        if self.error:
            raise self.error
        token_ids, detokenizer = self.token_ids[self.prompt_length :], self._read_text(final=True)
        total = None
        if self.logprobs is not None:
            total = sum(entry[token].logprob for entry, token in zip(self.logprobs, token_ids, strict=True))
        text = detokenizer.text if detokenizer else ""
        return CompletionOutput(
            self.index,
            text,
            token_ids,
            self.logprobs,
            total,
            self.finish_reason,
            self.stop_reason,
            self._exit_depths(self.prompt_length),
        )

    def _exit_depths(self, first: int) -> list[int] | None:
        return self.looping.exits[first - self.prompt_length :] if self.looping else None

    def _ends_on_token(self) -> bool:
        return self.token_ids[-1] in self._end_tokens and len(self.token_ids) > self.prompt_length

    @cached_property
    def _detokenizer(self) -> Detokenizer | None:
        if self._tokenizer is None:
            return None
        return Detokenizer(
            self._tokenizer,
            self.token_ids[: self.prompt_length],
            self.params,
            opens_reply=self._opens_reply,
            stop_rule=self.stop_rule,
        )

    def _read_text(self, *, final: bool) -> Detokenizer | None:
        """Text is made only when somebody needs it, which keeps it off the path of most steps."""
        if self._detokenizer:
            hidden = self._ends_on_token() and not self.params.include_stop_str_in_output
            self._detokenizer.advance(self.token_ids, len(self.token_ids) - hidden, final=final)
        return self._detokenizer

    def _entry(self, token: int, ranking: Ranking, count: int | None) -> Logprobs:
        rated = {token: (ranking.logprob, ranking.rank)}
        for rank, (other, logprob) in enumerate(
            zip(ranking.top_tokens[:count], ranking.top_logprobs, strict=False), 1
        ):
            rated.setdefault(other, (logprob, rank))
        tokenizer = self._tokenizer
        return {
            it: Logprob(*rating, tokenizer.piece(it) if tokenizer else None) for it, rating in rated.items()
        }


def _takes_prompt(processor: Callable[..., Any]) -> bool:
    parameters = inspect.signature(getattr(processor, "forward", processor)).parameters.values()
    return sum(it.default is it.empty and it.kind <= it.POSITIONAL_OR_KEYWORD for it in parameters) == 3
