"""Tokens to text, a few at a time, with stop strings."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq

from graphsafe.engine.params import SamplingParams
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

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._stops = tuple(params.stop or ())
        self._read = len(prompt_ids)  # The tokens before this are settled.
        self._partial = 0  # How much of the later tokens' text is in `text` already.
        starts = (max(0, self._read - size) for size in range(_CONTEXT_TOKENS, 3 * _CONTEXT_TOKENS))
        self._context = next(
            (at for at in starts if _UNFINISHED not in self._decode(prompt_ids[at:])), self._read
        )
        self.text = ""
        self.stop: str | None = None

    def advance(self, token_ids: Sequence[int], end: int, *, final: bool) -> None:
        """Extend `text` to cover `token_ids[:end]`, except for a character whose bytes are still to come."""
        if self.stop is not None or end <= self._read:
            return
        known = self._decode(token_ids[self._context : self._read])
        whole = self._decode(token_ids[self._context : end])
        fresh = whole[sum(takewhile(bool, map(eq, known, whole))) :]
        complete = fresh if final else fresh.rstrip(_UNFINISHED)
        searched = len(self.text)
        self.text += complete[self._partial :]
        self._partial = max(self._partial, len(complete))
        if fresh and complete == fresh:
            self._context, self._read, self._partial = self._read, end, 0
        self._cut_at_stop(searched)

    def safe_length(self) -> int:
        """How much of `text` no later token can turn into part of a stop string."""
        return length_before_partial(self.text, self._stops)

    def _cut_at_stop(self, searched: int) -> None:
        found = ((self.text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self._stops)
        if matches := [(start, stop) for start, stop in found if start >= 0]:
            start, self.stop = min(matches)
            self.text = self.text[: start + len(self.stop) * self._params.include_stop_str_in_output]

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._params.skip_special_tokens)
