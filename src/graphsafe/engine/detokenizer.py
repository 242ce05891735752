"""Tokens to text, a few at a time, with stop strings."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from operator import eq

from graphsafe.engine.params import SamplingParams
from graphsafe.engine.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
Span = Callable[[str], tuple[int, int]]  # The part of a text in which stop strings count.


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
        stop_span: Span | None = None,
    ) -> None:
        self._tokenizer, self._params, self._stop_span = tokenizer, params, stop_span
        self._stops = tuple(params.stop or ())
        self._skipped = tokenizer.special if params.skip_special_tokens else {}
        # Special tokens that are part of a stop string are decoded to be searched, and then left out.
        self._sought = (
            {token: it for token, it in self._skipped.items() if any(it in stop for stop in self._stops)}
            if self._stops
            else {}
        )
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
        safe = self._text[: length_before_partial(self._text, self._stops)]
        return self._shown(safe[: length_before_partial(safe, self._sought.values())])

    def advance(self, token_ids: Sequence[int], end: int, *, final: bool) -> None:
        """Extend `text` to cover `token_ids[:end]`, except for a character whose bytes are still to come."""
        if self.stop is not None or end <= self._read:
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
        self._cut_at_stop(searched)

    def _cut_at_stop(self, searched: int) -> None:
        text = self._text
        first, end = self._stop_span(text) if self._stop_span and self._stops else (0, len(text))
        found = ((text.find(stop, max(first, searched - len(stop) + 1), end), stop) for stop in self._stops)
        if matches := [(start, stop) for start, stop in found if start >= 0]:
            start, self.stop = min(matches)
            self._text = text[:start]

    def _shown(self, text: str) -> str:
        return re.sub("|".join(map(re.escape, self._sought.values())), "", text) if self._sought else text

    def _decode(self, ids: Sequence[int]) -> str:
        if self._sought:
            ids = [it for it in ids if it in self._sought or it not in self._skipped]
        skips = self._params.skip_special_tokens and not self._sought
        return self._tokenizer.decode([*self._lead, *ids], skip_special_tokens=skips)
