"""`LLM`: a model, loaded and ready to generate."""

from __future__ import annotations

import os
import random
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

import torch

from graphsafe.cache.allocator import PAGE_TOKENS
from graphsafe.engine.assembly import assemble
from graphsafe.engine.completion import Completion
from graphsafe.engine.context import Context, Scope
from graphsafe.engine.depths import Depths
from graphsafe.engine.driver import Driver
from graphsafe.engine.grammars import Grammars
from graphsafe.engine.loop import Loop
from graphsafe.engine.outputs import Delta, EngineStats, RequestOutput
from graphsafe.engine.params import NO_SEED, SamplingParams
from graphsafe.engine.progress import progress_bar
from graphsafe.engine.prompts import as_batch, template_options
from graphsafe.engine.requests import Reception, Request
from graphsafe.engine.runner import Runner
from graphsafe.engine.settings import Arguments
from graphsafe.errors import require_integer
from graphsafe.models.looped import Looped

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model from a hub name or a folder. Several threads may use it at once, and share its steps."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        graphs: str = "full",
        streams: int | str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int = 2048,
        gpu_memory_utilization: float | None = None,
        kv_cache_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        load_format: str = "auto",
        seed: int | None = None,
        speculative_config: Mapping[str, Any] | None = None,
        loops: int | None = None,
        loop_cache: str = "per_depth",
        cpu_moe: bool | int = False,
        device_map: Mapping[Any, Any] | str | None = None,
        tensor_parallel_size: int = 1,
        deterministic: bool = False,
    ) -> None:
        seeds = random.Random(None if seed in (None, NO_SEED) else require_integer("seed", seed, -(2**63)))
        arguments = Arguments(
            model=model,
            revision=revision,
            device=device,
            dtype=dtype,
            graphs=graphs,
            streams=streams,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            kv_cache_tokens=kv_cache_tokens,
            enable_prefix_caching=enable_prefix_caching,
            load_format=load_format,
            speculative_config=speculative_config,
            loops=loops,
            loop_cache=loop_cache,
            cpu_moe=cpu_moe,
            device_map=device_map,
            tensor_parallel_size=tensor_parallel_size,
            deterministic=deterministic,
        )
        executor, self.dtype, tokenizer, defaults = assemble(arguments)
        network, limits = executor.step.model, executor.step.limits
        self.device, self.max_model_len = executor.step.device, limits.max_length
        self._driver = Driver(Loop(Runner(executor)))
        self._reception = Reception(
            tokenizer,
            defaults,
            network.vocab_size,
            self.max_model_len,
            limits.pages * PAGE_TOKENS,
            seeds,
            Grammars(tokenizer, network.vocab_size, defaults.end_tokens),
            network.variants,
            Depths.of(network) if isinstance(network, Looped) else None,
        )

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Complete one prompt or several. If any is unusable, none is started."""
        return list(self._results(prompts, sampling_params, use_tqdm=use_tqdm))

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them."""
        several = isinstance(messages, (list, tuple)) and messages and isinstance(messages[0], (list, tuple))
        options = {"chat_template": chat_template, "tools": tools, **template_options(chat_template_kwargs)}
        prompts = [
            {"messages": it, "chat_template_kwargs": options} for it in (messages if several else [messages])
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None
    ) -> Generator[Delta, None, None]:
        """Yield one prompt's or conversation's text as it is made. Closing or dropping it frees its pages."""
        self._driver.require_open()
        return self._deltas(self._reception.accept(prompt, sampling_params).completions)

    def context(self, prompt: Any) -> Context:
        """A prompt or conversation as a value that can be extended, forked and scored, with asyncio."""
        return self._scope().context(prompt)

    def prepare(self) -> None:
        """On a GPU, compile and capture every step now, so that no request waits for that."""
        self._driver.loop.prepare()

    def reset_prefix_cache(self) -> None:
        self._driver.loop.forget_prefixes()

    def stats(self) -> EngineStats:
        return self._driver.loop.stats()

    def expert_loads(self) -> list[list[int]]:
        """For each layer that has experts, how many tokens each has served. It waits for the device."""
        return self._driver.loop.runner.expert_loads()

    def get_tokenizer(self) -> Any:
        """The checkpoint's transformers tokenizer, or None."""
        return self._reception.tokenizer.backend if self._reception.tokenizer else None

    def get_default_sampling_params(self) -> SamplingParams:
        """What the checkpoint's generation config sets."""
        return SamplingParams(**self._reception.defaults.sampling)

    def close(self) -> None:
        """Free the graphs, the cache and the weights, and end the other ranks."""
        if not self._driver.closed:
            self._driver.close()
            self._reception.grammars.close()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _scope(self) -> Scope:
        self._driver.require_open()
        return Scope(self._reception, self._driver)

    def _results(
        self, prompts: Any, params: Params, *, use_tqdm: bool
    ) -> Generator[RequestOutput, None, None]:
        """Refuses at once, and then yields the results in order, each as soon as it is whole."""
        self._driver.require_open()
        return self._outputs(self._reception.accept_all(as_batch(prompts), params), use_tqdm)

    def _outputs(self, requests: list[Request], use_tqdm: bool) -> Generator[RequestOutput, None, None]:
        loop, completions = self._driver.loop, [it for request in requests for it in request.completions]
        most_tokens = sum(completion.max_length - completion.prompt_length for completion in completions)
        unused = -loop.generated_tokens  # What ends early counts as done.
        try:
            with progress_bar("Generating", most_tokens, enabled=use_tqdm) as show:
                loop.submit(completions)
                for request in requests:
                    for completion in request.completions:
                        while completion.finish_reason is None:
                            self._driver.loop.advance()
                            show(loop.generated_tokens + unused)
                        unused += completion.max_length - len(completion.token_ids)
                    yield request.output()
        finally:
            loop.cancel(completions)

    def _deltas(self, completions: list[Completion]) -> Generator[Delta, None, None]:
        remaining = len(completions)
        try:
            self._driver.loop.submit(completions)
            while remaining:
                for delta in self._driver.loop.advance(completions):
                    remaining -= delta.finish_reason is not None
                    yield delta
        finally:
            if not self._driver.closed:
                self._driver.loop.cancel(completions)
