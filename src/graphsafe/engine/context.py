"""`Context`: a token sequence as a value. Forking one is using it twice."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from graphsafe.engine.outputs import CompletionOutput
from graphsafe.engine.params import MAX_COMPLETIONS, MAX_TOP_TOKENS, Constraint, SamplingParams
from graphsafe.engine.prompts import Prompt, chat_options, read_continuation, salt_of
from graphsafe.errors import EngineError, InputError, TooLongError, brief, require_integer

if TYPE_CHECKING:
    from graphsafe.engine.completion import Completion
    from graphsafe.engine.driver import Driver
    from graphsafe.engine.requests import Reception

_REMEMBERED_FORKS = 4
_ONE_STEP = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=1)


class Candidate(NamedTuple):
    token_id: int
    logprob: float


@dataclass(frozen=True)
class Branch(CompletionOutput):
    context: Context  # What it was generated from, followed by `token_ids`.


@dataclass(eq=False)
class Scope:
    """The engine, as one program sees it."""

    reception: Reception
    driver: Driver
    max_fan_out: int | None = None
    _unfinished: int = 0

    def context(self, prompt: object) -> Context:
        read, salt = self.reception.read(prompt), salt_of(prompt)
        scope = self if salt is None else replace(self, reception=self.reception.partitioned(salt))
        return Context(scope, tuple(read.token_ids), chat_options(prompt), _opens_reply=read.opens_reply)

    async def finish(self, completions: list[Completion]) -> None:
        if self.max_fan_out is not None and self._unfinished + len(completions) > self.max_fan_out:
            raise InputError(f"a program's fan-out is limited to {self.max_fan_out:,} sequences at once")
        self._unfinished += len(completions)
        try:
            await self.driver.finish(completions)
        finally:
            self._unfinished -= len(completions)
        for completion in completions:  # A program would take the text so far for an answer.
            if completion.finish_reason == "error":
                raise EngineError(str(completion.stop_reason))


@dataclass(frozen=True, repr=False)
class Context:
    """It holds nothing on the device. The cache keeps its state for as long as there is room."""

    _scope: Scope = field(compare=False)
    _tokens: tuple[int, ...]
    _chat: Mapping[str, Any] | None = field(compare=False)  # Its template's options, if it is a conversation.
    _forks: tuple[int, ...] = field(default=(), compare=False)  # Where its ancestors' last tokens are.
    # A structured output that was cut short, and where it began.
    _unfinished: tuple[Constraint, int] | None = field(default=None, compare=False)
    _opens_reply: bool = field(default=False, compare=False)

    def __len__(self) -> int:
        return len(self._tokens)

    def __repr__(self) -> str:
        return f"<Context of {len(self)} tokens>"

    @property
    def token_ids(self) -> list[int]:
        return list(self._tokens)

    @property
    def text(self) -> str:
        """With its special tokens."""
        tokenizer = self._scope.reception.tokenizer
        return tokenizer.decode(self.token_ids) if tokenizer else ""

    @property
    def room(self) -> int:
        """How many more tokens the model's context can take."""
        return self._scope.reception.max_length - len(self)

    @property
    def end_tokens(self) -> frozenset[int]:
        return self._scope.reception.defaults.end_tokens

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text that these tokens would add to this context."""
        return self._scope.reception.text_after(
            self._tokens, self._read(list(token_ids)), opens_reply=self._opens_reply
        )

    def new(self, prompt: Any) -> Context:
        """An unrelated context on the same model."""
        return self._scope.context(prompt)

    def extend(self, text_or_token_ids: str | Sequence[int]) -> Context:
        """Text is tokenized by itself, so this context stays a prefix of the result."""
        return self._extended(text_or_token_ids)

    def _extended(self, continuation: object) -> Context:
        more = self._read(continuation)
        if len(more) > self.room:
            raise TooLongError(
                f"the context is too long: {len(self):,} tokens and at least {len(more):,} more exceed "
                f"max_model_len={self._scope.reception.max_length}",
                field="prompt",
            )
        return self._child(more, self._unfinished)

    def ask(self, text: str) -> Context:
        """In a conversation, end the assistant's turn and add the user's. Otherwise add a paragraph."""
        if not isinstance(text, str):
            raise InputError(f"ask takes a string, not {brief(text)}")
        tokenizer, ended = self._scope.reception.tokenizer, replace(self, _unfinished=None)
        limit = self._scope.reception.max_length
        if self._chat is None or tokenizer is None:
            paragraph = f"\n\n{text}\n"
            return ended._extended(tokenizer.as_plain_text(paragraph, limit) if tokenizer else paragraph)
        written = tokenizer.decode(self._tokens[-1:]) if self._tokens[-1] in self.end_tokens else ""
        turn = tokenizer.render_next_turn(text, self._chat, limit, after=written)
        return replace(ended._extended(turn), _opens_reply=True)

    async def generate(self, params: SamplingParams | None = None) -> list[Branch]:
        """`params.n` branches."""
        reception = self._scope.reception
        params = reception.resolve(params)
        if params.prompt_logprobs is not None:
            raise InputError("a branch has no prompt_logprobs; use score", field="prompt_logprobs")
        constraint, begun = params.constraint, len(self)
        grammar = await reception.grammars.compile_meanwhile(constraint)
        earlier, start = self._unfinished or (None, 0)
        if grammar and earlier == constraint and (rest := grammar.after(list(self._tokens[start:]))):
            grammar, begun = rest, start
        completions = self._start(params, grammar=grammar)
        await self._scope.finish(completions)
        outputs = [completion.output() for completion in completions]
        unfinished = (constraint, begun) if constraint else None
        return [Branch(**vars(it), context=self._child(it.token_ids, unfinished)) for it in outputs]

    async def score(self, continuations: Iterable[str | Sequence[int]]) -> list[float]:
        """The log-probability of each continuation: the sum over its tokens."""
        if isinstance(continuations, (str, bytes)) or not isinstance(continuations, Iterable):
            raise InputError(f"score takes a list of continuations, not {brief(continuations)}")
        listed = list(continuations)
        require_integer("the number of continuations", len(listed), 0, MAX_COMPLETIONS)
        params = self._scope.reception.resolve(replace(_ONE_STEP, prompt_logprobs=0))
        completions = [self.extend(it)._start(params, scored_from=len(self))[0] for it in listed]
        await self._scope.finish(completions)
        return [completion.scored_logprob() for completion in completions]

    async def top_tokens(self, k: int) -> list[Candidate]:
        """The k likeliest next tokens, best first."""
        params = self._scope.reception.resolve(_ONE_STEP)
        params.logprobs = require_integer("k", k, 1, MAX_TOP_TOKENS)  # More than a request may ask for.
        (completion,) = self._start(params)
        await self._scope.finish([completion])
        assert completion.logprobs is not None
        rated = sorted(completion.logprobs[0].items(), key=lambda it: it[1].rank)
        return [Candidate(token, rating.logprob) for token, rating in rated[:k]]

    def _read(self, continuation: object) -> list[int]:
        reception = self._scope.reception
        return read_continuation(
            continuation, reception.tokenizer, reception.vocab_size, reception.max_length
        )

    def _child(self, more: list[int], unfinished: tuple[Constraint, int] | None) -> Context:
        forks = (*self._forks, len(self) - 1)[-_REMEMBERED_FORKS:]
        return Context(
            self._scope, (*self._tokens, *more), self._chat, forks, unfinished, self._opens_reply and not more
        )

    def _start(self, params: SamplingParams, **options: Any) -> list[Completion]:
        prompt = Prompt(None, self.token_ids, self._opens_reply)
        return self._scope.reception.start(prompt, params, branch_points=self._forks, **options).completions
