"""Structured output: compiles a constraint with llguidance, and follows a sequence through it."""

from __future__ import annotations

import asyncio
import re
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphsafe.engine.grammar_text import grammar_of, needs_trial
from graphsafe.engine.params import Constraint
from graphsafe.errors import InputError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from graphsafe.engine.tokenizer import Tokenizer

_FIELD = "structured_outputs"
_KINDS = {"json": "JSON schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_REMEMBERED_GRAMMARS = 64
_SLOW_MASK_SECONDS, _MASKS_UNDER_SUSPICION = 0.003, 256
_MASK_WORKERS = ThreadPoolExecutor(32, thread_name_prefix="graphsafe-mask")


@dataclass(eq=False)
class Grammar:
    start: LLMatcher  # Only ever copied.
    # After a slow one, how many more go to a worker, whichever completion they are for.
    suspect_masks: int = 0

    def after(self, tokens: list[int]) -> Grammar | None:
        """What is left of it, if these tokens begin an output and do not end it."""
        matcher = self.start.deep_copy()
        fits = matcher.try_consume_tokens(tokens) == len(tokens) and not matcher.is_stopped()
        return Grammar(matcher, self.suspect_masks) if fits else None


class Grammars:
    """llguidance drops the GIL, so compiling is done on threads: once, however many ask at a time."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens
        self._vocabulary: LLTokenizer | None = None
        self._vocabulary_lock, self._lock = threading.Lock(), threading.Lock()
        self._compiled: OrderedDict[Constraint, Future[Grammar | str]] = OrderedDict()  # Or what is wrong.
        # By whether they need a trial, which may take seconds and gigabytes.
        self._workers = {False: ThreadPoolExecutor(32), True: ThreadPoolExecutor(4)}
        self._closed = False

    def compile(self, constraint: Constraint) -> Grammar:
        return _usable(self._begin(constraint).result())

    async def compile_meanwhile(self, constraint: Constraint | None) -> Grammar | None:
        if constraint is None:
            return None
        if not (future := self._begin(constraint)).done():
            await asyncio.shield(asyncio.wrap_future(future))  # Others may be waiting for it too.
        return _usable(future.result())

    def close(self) -> None:
        self._closed = True
        for workers in self._workers.values():
            workers.shutdown(wait=False, cancel_futures=True)

    def vocabulary(self) -> LLTokenizer:
        """Made on first use, which takes about a second."""
        if self._tokenizer is None:
            raise InputError("structured output needs a tokenizer, and this model has none", field=_FIELD)
        with self._vocabulary_lock:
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

    def _begin(self, constraint: Constraint) -> Future[Grammar | str]:
        with self._lock:
            if self._closed:
                raise InputError("this LLM has been closed")
            if constraint not in self._compiled:
                workers = self._workers[needs_trial(constraint.text)]
                self._compiled[constraint] = workers.submit(self._compile, constraint)
                if len(self._compiled) > _REMEMBERED_GRAMMARS:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(constraint)
            return self._compiled[constraint]

    def _compile(self, constraint: Constraint) -> Grammar | str:
        from llguidance import LLMatcher, LLParserLimits

        try:
            vocabulary, limits = self.vocabulary(), LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(vocabulary, grammar_of(*constraint), log_level=0, limits=limits)
            matcher.compute_bitmask()  # Finds a grammar that allows nothing, and does the slowest mask here.
            problem = matcher.get_error()
        except (ValueError, RecursionError) as error:
            problem = str(error)
        if constraint.kind != "grammar":  # The place is in a grammar that the user never saw.
            problem = re.sub(r"^(at )?\d+\(\d+\): ", "", problem)
        return (
            f"the {_KINDS[constraint.kind]} is unusable: {_brief(problem)}" if problem else Grammar(matcher)
        )


class Guide:
    """One completion's place in its grammar."""

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        self._grammar, self._prompt_length = grammar, prompt_length
        self.restart()

    def restart(self) -> None:
        self._matcher: LLMatcher | None = None  # Copied late, since most of a large `n` only wait.
        self._read, self.complete = self._prompt_length, False
        self._mask: bytes | Future[bytes] | None = None

    def read(self, token_ids: list[int]) -> LLMatcher:
        if self._matcher is None:
            self._matcher = self._grammar.start.deep_copy()
        if len(token_ids) > self._read:
            self._matcher.consume_tokens(token_ids[self._read :])
            _check(self._matcher)
            self._read, self.complete, self._mask = len(token_ids), self._matcher.is_stopped(), None
        return self._matcher

    def mask(self, token_ids: list[int]) -> bytes | Future[bytes]:
        """A bit for each token that may come next, or the promise of a worker that is still at it."""
        matcher, grammar = self.read(token_ids), self._grammar
        if self._mask is None and grammar.suspect_masks > 0:
            grammar.suspect_masks -= 1
            self._mask = _MASK_WORKERS.submit(_mask, matcher, grammar)
        elif self._mask is None:
            self._mask = _mask(matcher, grammar)
        if isinstance(self._mask, Future) and self._mask.done():
            self._mask = self._mask.result()
        return self._mask


def _usable(compiled: Grammar | str) -> Grammar:
    if isinstance(compiled, str):
        raise InputError(compiled, field=_FIELD)
    return compiled


def _mask(matcher: LLMatcher, grammar: Grammar) -> bytes:
    started = time.thread_time()
    bits = matcher.compute_bitmask()
    if time.thread_time() - started > _SLOW_MASK_SECONDS:
        grammar.suspect_masks = _MASKS_UNDER_SUSPICION
    _check(matcher)
    return bits


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise InputError(f"the output cannot follow its grammar: {_brief(matcher.get_error())}", field=_FIELD)


def _brief(problem: str) -> str:
    """Without the excerpt of the grammar that llguidance appends."""
    return " ".join(re.split(r"\n\s*\d+ \||<non-verbose/>", problem)[0].split())[:300]
