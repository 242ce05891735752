"""Turns prompts and parameters into completions, or refuses them all before any work starts."""

from __future__ import annotations

import hashlib
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphsafe.engine.completion import Completion
from graphsafe.engine.defaults import Defaults
from graphsafe.engine.outputs import RequestOutput
from graphsafe.engine.params import SamplingParams, resolve
from graphsafe.engine.prompts import Prompt, read_prompt
from graphsafe.engine.tokenizer import Tokenizer
from graphsafe.errors import InputError, PromptError


class Request(NamedTuple):
    prompt: Prompt
    completions: list[Completion]

    def output(self) -> RequestOutput:
        outputs = [completion.output() for completion in self.completions]
        return RequestOutput(*self.prompt, self.completions[0].prompt_logprobs, outputs)


@dataclass(frozen=True)
class Reception:
    tokenizer: Tokenizer | None
    defaults: Defaults
    vocab_size: int
    max_length: int
    cache_tokens: int
    seeds: random.Random  # For requests that bring no seed.

    def accept_all(self, prompts: list[Any], params: Any) -> list[Request]:
        each = params if isinstance(params, (list, tuple)) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts and {len(each)} sets of sampling parameters")
        requests = []
        for index, pair in enumerate(zip(prompts, each, strict=True)):
            try:
                requests.append(self.accept(*pair))
            except InputError as error:
                located = PromptError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error))
                located.index, located.cause = index, str(error)
                raise located from None
        return requests

    def accept(self, raw_prompt: object, given: SamplingParams | None) -> Request:
        defaults = self.defaults.sampling
        params = resolve(SamplingParams(**defaults) if given is None else given, defaults, self.vocab_size)
        if params.stop and self.tokenizer is None:
            raise InputError("stop strings need a tokenizer, and this model has none; use stop_token_ids")
        prompt = read_prompt(raw_prompt, self.tokenizer, self.vocab_size, self.max_length)
        max_length = self._max_length(len(prompt.token_ids), params.max_tokens)
        seed = self.seeds.getrandbits(64) if params.seed is None else params.seed
        shared: dict[str, Any] = {"end_tokens": self.defaults.end_tokens, "tokenizer": self.tokenizer}
        completions = [
            Completion(
                prompt.token_ids,
                params,
                index=index,
                seed=_mixed(seed, index),
                max_length=max_length,
                **shared,
            )
            for index in range(params.n)
        ]
        return Request(prompt, completions)

    def _max_length(self, prompt_tokens: int, max_tokens: int | None) -> int:
        holdable = self.cache_tokens + 1  # The last token is never computed.
        wanted = max(holdable, prompt_tokens + 1) if max_tokens is None else prompt_tokens + max_tokens
        length = min(wanted, self.max_length)
        if length > holdable:
            raise InputError(
                f"the request can never fit: {prompt_tokens:,} prompt tokens and "
                f"{length - prompt_tokens:,} new ones, in a cache of {self.cache_tokens:,}; "
                "raise kv_cache_tokens or lower max_tokens"
            )
        return length


def _mixed(seed: int, index: int) -> int:
    """So that completion 1 of seed 0 is not completion 0 of seed 1."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest())
