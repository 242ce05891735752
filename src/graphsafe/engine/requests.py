"""Turns prompts and parameters into completions, or refuses them all before any work starts."""

from __future__ import annotations

import hashlib
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from graphsafe.engine.completion import Completion
from graphsafe.engine.defaults import Defaults
from graphsafe.engine.depths import Depths, require_no_loop_options
from graphsafe.engine.detokenizer import Detokenizer
from graphsafe.engine.grammars import Grammar, Grammars, Guide
from graphsafe.engine.markup import CHANNEL, MESSAGE, THINK
from graphsafe.engine.outputs import RequestOutput
from graphsafe.engine.params import SamplingParams, resolve
from graphsafe.engine.prompts import Prompt, read_prompt, require_length, salt_of
from graphsafe.engine.stop_rules import StopRule
from graphsafe.engine.tokenizer import Tokenizer
from graphsafe.errors import InputError, PromptError

if TYPE_CHECKING:
    from graphsafe.cache.state import Variants


class Request(NamedTuple):
    prompt: Prompt
    completions: list[Completion]

    def output(self) -> RequestOutput:
        outputs = [completion.output() for completion in self.completions]
        first = self.completions[0]
        return RequestOutput(
            self.prompt.text, self.prompt.token_ids, first.prompt_logprobs, outputs, first.reused or 0
        )


@dataclass(frozen=True)
class Reception:
    tokenizer: Tokenizer | None
    defaults: Defaults
    vocab_size: int
    max_length: int
    cache_tokens: int
    seeds: random.Random  # For requests that bring no seed.
    grammars: Grammars
    variants: Variants
    depths: Depths | None  # If the model is looped.
    partition: bytes = b""  # Of the prefix cache. Requests in different ones share nothing.

    def partitioned(self, *salts: object) -> Reception:
        """For requests that may share cached prefixes only with those that have the same salts."""
        if all(it is None for it in salts):
            return self
        return replace(self, partition=hashlib.blake2b(self.partition + ascii(salts).encode()).digest())

    def accept_all(self, prompts: list[Any], params: Any) -> list[Request]:
        each = params if isinstance(params, (list, tuple)) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts and {len(each)} sets of sampling parameters")
        requests = []
        for index, pair in enumerate(zip(prompts, each, strict=True)):
            try:
                requests.append(self.accept(*pair))
            except InputError as error:
                message = f"prompt {index}: {error}" if len(prompts) > 1 else str(error)
                located = PromptError(message, field=error.field)
                located.index, located.cause = index, str(error)
                raise located from None
        return requests

    def accept(self, raw_prompt: object, given: SamplingParams | None) -> Request:
        params = self.resolve(given)
        return self.partitioned(salt_of(raw_prompt)).start(self.read(raw_prompt), params)

    def resolve(self, given: SamplingParams | None) -> SamplingParams:
        defaults = self.defaults.sampling
        params = resolve(SamplingParams(**defaults) if given is None else given, defaults, self.vocab_size)
        if params.stop and self.tokenizer is None:
            raise InputError(
                "stop strings need a tokenizer, and this model has none; use stop_token_ids", field="stop"
            )
        if self.depths:
            self.depths.check(params)
        else:
            require_no_loop_options(params)
        return params

    def read(self, raw_prompt: object) -> Prompt:
        try:
            return read_prompt(raw_prompt, self.tokenizer, self.vocab_size, self.max_length)
        except InputError as error:
            error.field = error.field or "prompt"
            raise

    def text_after(self, prompt_ids: Sequence[int], more: list[int], *, opens_reply: bool) -> str:
        if self.tokenizer is None:
            return ""
        detokenizer = Detokenizer(self.tokenizer, prompt_ids, SamplingParams(), opens_reply=opens_reply)
        detokenizer.advance([*prompt_ids, *more], len(prompt_ids) + len(more), final=True)
        return detokenizer.text

    def start(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        grammar: Grammar | None = None,
        branch_points: tuple[int, ...] = (),
        scored_from: int = 1,
    ) -> Request:
        """`params` are resolved. `grammar` replaces their constraint."""
        length = len(prompt.token_ids)
        require_length(length, self.max_length)
        max_length = self._max_length(length, params.max_tokens)
        if grammar is None and (constraint := params.constraint):
            grammar = self.grammars.compile(constraint)
        seed = self.seeds.getrandbits(64) if params.seed is None else _hashed(params.seed, prompt.token_ids)
        looping = self.depths.looping(params, length) if self.depths else None
        variant = self.partition, self.variants.of(length), looping and (looping.most, looping.seed)
        opens_reply = prompt.opens_reply and not grammar  # A grammar counts the space before a first word.
        stop_rule = self._stop_rule(prompt) if opens_reply and params.stop else None
        completions = [
            Completion(
                prompt.token_ids,
                params,
                index=index,
                seed=_hashed(seed, [index]),
                max_length=max_length,
                end_tokens=self.defaults.end_tokens,
                tokenizer=self.tokenizer,
                variant=variant,
                branch_points=branch_points,
                guide=Guide(grammar, length) if grammar else None,
                scored_from=scored_from,
                opens_reply=opens_reply,
                stop_rule=stop_rule,
                looping=looping and replace(looping, exits=[]),
            )
            for index in range(params.n)
        ]
        return Request(prompt, completions)

    def _stop_rule(self, prompt: Prompt) -> StopRule:
        assert self.tokenizer is not None
        thinking = self.tokenizer.decode(prompt.token_ids[-16:]).rstrip().endswith(THINK)
        return StopRule(thinking, channels={CHANNEL, MESSAGE} <= set(self.tokenizer.special.values()))

    def _max_length(self, prompt_tokens: int, max_tokens: int | None) -> int:
        holdable = self.cache_tokens + 1  # The last token is never computed.
        wanted = max(holdable, prompt_tokens + 1) if max_tokens is None else prompt_tokens + max_tokens
        length = min(wanted, self.max_length)
        if length > holdable:
            raise InputError(
                f"the request can never fit: {prompt_tokens:,} prompt tokens and "
                f"{length - prompt_tokens:,} new ones, in a cache of {self.cache_tokens:,}; "
                "raise kv_cache_tokens or lower max_tokens",
                field="prompt" if prompt_tokens >= holdable else "max_tokens",
            )
        return length


def _hashed(seed: int, numbers: list[int]) -> int:
    """With one seed, each prompt and each of its completions still has a random stream of its own."""
    data = f"{seed}/".encode() + array("i", numbers).tobytes()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
