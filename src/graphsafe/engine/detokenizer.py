"""Tokens to text, a few at a time, with stop strings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq

from graphsafe.engine.params import SamplingParams
from graphsafe.engine.stop_rules import MARKS, StopRule
from graphsafe.engine.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4


def length_before_partial(text: str, markers: Iterable[str]) -> int:
    """Where `text` ends in the beginning of a marker, or its length if it does not."""
    safe = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), safe)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, safe)
        safe = safe if start < 0 else start
    return safe


class Detokenizer:
    """New tokens are decoded behind a few old ones, because a token's spacing depends on what precedes it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        *,
        opens_reply: bool = False,
        stop_rule: StopRule | None = None,
    ) -> None:
        self._tokenizer, self._params, self._rule = tokenizer, params, stop_rule
        self._stops = tuple(params.stop or ())
        self._skipped = tokenizer.special if params.skip_special_tokens else {}
        # Special tokens that a stop string or its rule needs are decoded to be searched, and then left out.
        self._sought = {
            token: it
            for token, it in (self._skipped.items() if self._stops else ())
            if any(it in stop for stop in self._stops) or (stop_rule and it in MARKS)
        }
        self._doubt: int | None = None  # Where a stop string is that may yet turn out to count.
        self._read = len(prompt_ids)  # The tokens before this are settled.
        self._partial = 0  # How much of the later tokens' text is in `_text` already.
        self._lead: list[int] = []
        starts = (
            ()
            if opens_reply
            else (max(0, self._read - size) for size in range(_CONTEXT_TOKENS, 3 * _CONTEXT_TOKENS))
        )
        self._context = next(
            (at for at in starts if _UNFINISHED not in self._decode(prompt_ids[at:])), self._read
        )
        has_text = not opens_reply and any(it not in self._skipped for it in prompt_ids)
        if has_text and not self._decode(prompt_ids[self._context :]):
            self._lead = tokenizer.word
        self._text = ""
        self.stop: str | None = None

    @property
    def text(self) -> str:
        kept = self.stop if self.stop and self._params.include_stop_str_in_output else ""
        return self._shown(self._text) + kept

    @property
    def safe_text(self) -> str:
        """What no later token can turn into part of a stop string."""
        safe = self._text[: length_before_partial(self._text, self._stops)][: self._doubt]
        return self._shown(safe[: length_before_partial(safe, self._sought.values())])

    def advance(self, token_ids: Sequence[int], end: int, *, final: bool) -> None:
        """Extend `text` to cover `token_ids[:end]`, except for a character whose bytes are still to come."""
        if self.stop is not None:
            return
        if end <= self._read:
            self._cut_at_stop(len(self._text), final=final)
            return
        known = self._decode(token_ids[self._context : self._read])
        whole = self._decode(token_ids[self._context : end])
        fresh = whole[sum(takewhile(bool, map(eq, known, whole))) :]
        complete = fresh if final else fresh.rstrip(_UNFINISHED)
        searched = len(self._text)
        self._text += complete[self._partial :]
        self._partial = max(self._partial, len(complete))
        if fresh and complete == fresh:
            self._context, self._read, self._partial = self._read, end, 0
        self._cut_at_stop(searched, final=final)

    def _cut_at_stop(self, searched: int, *, final: bool) -> None:
        searched, self._doubt = searched if self._doubt is None else self._doubt, None
        for start, stop in sorted(self._matches(searched)):
            counts = self._rule.counts(self._text, start) if self._rule else True
            if counts is None and not final:
                self._doubt = start
                return
            if counts is not False:
                self._text, self.stop = self._text[:start], stop
                return

    def _matches(self, searched: int) -> Iterator[tuple[int, str]]:
        for stop in self._stops:
            start = max(0, searched - len(stop) + 1)
            while (start := self._text.find(stop, start)) >= 0:
                yield start, stop
                start += 1

    def _shown(self, text: str) -> str:
        return re.sub("|".join(map(re.escape, self._sought.values())), "", text) if self._sought else text

    def _decode(self, ids: Sequence[int]) -> str:
        if self._sought:
            ids = [it for it in ids if it in self._sought or it not in self._skipped]
        skips = self._params.skip_special_tokens and not self._sought
        return self._tokenizer.decode([*self._lead, *ids], skip_special_tokens=skips)
