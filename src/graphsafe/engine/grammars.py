"""Structured output: compiles a constraint with llguidance, and follows a sequence through it."""

from __future__ import annotations

import functools
import re
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from graphsafe.engine.grammar_text import grammar_of
from graphsafe.engine.params import Constraint
from graphsafe.errors import InputError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from graphsafe.engine.tokenizer import Tokenizer

_FIELD = "structured_outputs"
_KINDS = {"json": "JSON schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_REMEMBERED_GRAMMARS = 64
_SLOW_MASK_SECONDS = 0.002

# llguidance drops the GIL. There are threads enough that a quick grammar need not queue behind slow ones.
WORKERS = ThreadPoolExecutor(64, thread_name_prefix="graphsafe-grammar")


class Grammars:
    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self.compile = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._compile)

    def vocabulary(self) -> LLTokenizer:
        """Made on first use, which takes about a second."""
        if self._tokenizer is None:
            raise InputError("structured output needs a tokenizer, and this model has none", field=_FIELD)
        with self._lock:
            if self._vocabulary is None:
                from llguidance.hf import from_tokenizer

                backend = self._tokenizer.backend
                size = max(self._vocab_size, len(backend))
                ends = sorted(token for token in self._end_tokens if 0 <= token < size)
                try:
                    self._vocabulary = from_tokenizer(backend, size, ends or None)
                except ValueError as error:
                    message = f"structured output cannot use this tokenizer: {first_line(error)}"
                    raise InputError(message, field=_FIELD) from None
            return self._vocabulary

    def _compile(self, constraint: Constraint) -> LLMatcher:
        """A matcher at the start of its grammar, only ever to be copied."""
        from llguidance import LLMatcher, LLParserLimits

        vocabulary, (kind, text) = self.vocabulary(), constraint
        try:
            grammar = grammar_of(kind, text)
            matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
            matcher.compute_bitmask()  # Finds a grammar that allows nothing, and does the slowest mask here.
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InputError(f"the {_KINDS[kind]} is unusable: {_brief(problem)}", field=_FIELD)
        return matcher


def resumed(start: LLMatcher, tokens: list[int]) -> LLMatcher | None:
    """The matcher after these tokens, if they begin an output and do not end it."""
    matcher = start.deep_copy()
    return matcher if matcher.try_consume_tokens(tokens) == len(tokens) and not matcher.is_stopped() else None


class Guide:
    """One completion's place in its grammar."""

    def __init__(self, start: LLMatcher, prompt_length: int) -> None:
        self._start, self._prompt_length = start, prompt_length
        self._slow = False
        self.restart()

    def restart(self) -> None:
        self._matcher: LLMatcher | None = None  # Copied late, since most of a large `n` only wait.
        self._read, self.complete = self._prompt_length, False
        self.pending: Future[bytes] | None = None

    def read(self, token_ids: list[int]) -> LLMatcher:
        if self._matcher is None:
            self._matcher = self._start.deep_copy()
        if len(token_ids) > self._read:
            self._matcher.consume_tokens(token_ids[self._read :])
            _check(self._matcher)
            self._read, self.complete, self.pending = len(token_ids), self._matcher.is_stopped(), None
        return self._matcher

    def mask(self, token_ids: list[int]) -> bytes | None:
        """A bit for each token that may come next. Once one was slow, None until a worker has made it."""
        matcher = self.read(token_ids)
        if self._slow:
            self.pending = self.pending or WORKERS.submit(_mask, matcher)
            return self.pending.result() if self.pending.done() else None
        started = time.thread_time()
        bits = _mask(matcher)
        self._slow = time.thread_time() - started > _SLOW_MASK_SECONDS
        return bits


def _mask(matcher: LLMatcher) -> bytes:
    bits = matcher.compute_bitmask()
    _check(matcher)
    return bits


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise InputError(f"the output cannot follow its grammar: {_brief(matcher.get_error())}", field=_FIELD)


def _brief(problem: str) -> str:
    """Without the excerpt of the grammar that llguidance appends."""
    return " ".join(re.split(r"\n\s*\d+ \||<non-verbose/>", problem)[0].split())[:300]
