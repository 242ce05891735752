"""`LLM`: a model, loaded and ready to generate."""

from __future__ import annotations

import os
import random
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

import torch

from graphsafe.cache.allocator import PAGE_TOKENS, pages_for
from graphsafe.engine import placement
from graphsafe.engine.completion import Completion
from graphsafe.engine.context import Context, Scope
from graphsafe.engine.defaults import read_defaults
from graphsafe.engine.depths import Depths
from graphsafe.engine.driver import Driver
from graphsafe.engine.grammars import Grammars
from graphsafe.engine.limits import Limits
from graphsafe.engine.loading import Models
from graphsafe.engine.loop import Loop
from graphsafe.engine.memory import plan_memory
from graphsafe.engine.outputs import Delta, EngineStats, RequestOutput
from graphsafe.engine.params import SamplingParams
from graphsafe.engine.progress import progress_bar
from graphsafe.engine.prompts import as_batch, template_options
from graphsafe.engine.requests import Reception, Request
from graphsafe.engine.runner import Runner
from graphsafe.engine.speculative_config import SpeculativeConfig
from graphsafe.engine.step import DeviceStep
from graphsafe.engine.tokenizer import Tokenizer
from graphsafe.errors import (
    InputError,
    require_choice,
    require_flag,
    require_integer,
    require_number,
)
from graphsafe.models.checkpoint import Checkpoint
from graphsafe.models.looped import Looped
from graphsafe.models.looped_config import MAX_LOOPS
from graphsafe.runtime import require_streams

Params = SamplingParams | Sequence[SamplingParams] | None
_MAX_SLOTS = 8192


class LLM:
    """A model from a hub name or a folder. Several threads may use it at once, and share its steps."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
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
    ) -> None:
        require_choice("graphs", graphs, ("full", "piecewise", "off"))
        require_streams(streams)
        shares = require_flag("enable_prefix_caching", enable_prefix_caching)
        require_choice("load_format", load_format, ("auto", "dummy"))
        step_tokens = require_integer("max_num_batched_tokens", max_num_batched_tokens, 1, 1 << 20)
        slots = min(require_integer("max_num_seqs", max_num_seqs, 1, _MAX_SLOTS), step_tokens)
        if max_model_len is not None:
            max_model_len = require_integer("max_model_len", max_model_len, 2)
        if kv_cache_tokens is not None:
            kv_cache_tokens = require_integer("kv_cache_tokens", kv_cache_tokens, 1, 1 << 30)
        if gpu_memory_utilization is not None:
            require_number("gpu_memory_utilization", gpu_memory_utilization, 0, 1, above_low=True)
        if loops is not None:
            loops = require_integer("loops", loops, 1, MAX_LOOPS)
        shared_plane = require_choice("loop_cache", loop_cache, ("per_depth", "shared")) == "shared"
        drafting = None if speculative_config is None else SpeculativeConfig(speculative_config)
        seeds = random.Random(None if seed is None else require_integer("seed", seed, -(2**63)))
        self.device, named_dtype = placement.choose_device(device), placement.named_dtype(dtype)

        checkpoint = Checkpoint(model)
        checkpoint.set_loops(loops, shared_plane=shared_plane)
        tokenizer = Tokenizer.load(checkpoint.folder, checkpoint.config)
        defaults = read_defaults(checkpoint, tokenizer)
        self.dtype = named_dtype or placement.default_dtype(checkpoint.config, self.device)
        models = Models(
            checkpoint, drafting.model if drafting else None, self.dtype, dummy=load_format == "dummy"
        )
        outline = models.target.model
        self.max_model_len = max_model_len or outline.context_length
        if self.max_model_len > outline.context_length:
            raise InputError(
                f"max_model_len={max_model_len} exceeds the model's context of {outline.context_length}"
            )
        speculation = (
            drafting.fit(models, step_tokens, defaults.end_tokens, self.device) if drafting else None
        )
        shares &= not shared_plane  # That keeps only the last loop's keys, and a prompt needs all.
        wanted = Limits(
            pages_for(kv_cache_tokens or 0),
            slots,
            step_tokens,
            self.max_model_len,
            shares=shares,
            recurrent=any(spec.recurrent for spec in outline.state),
            looped=isinstance(outline, Looped),
            drafts=drafting.drafts if drafting else 0,
        )
        limits = plan_memory(models.outlines, wanted, self.device, gpu_memory_utilization)
        network, draft = models.load(self.device)
        step = DeviceStep(
            network,
            limits,
            self.device,
            piecewise=graphs == "piecewise",
            speculation=speculation,
            draft=draft,
        )
        runner = Runner(step, graphs=graphs, streams=streams)
        self._driver = Driver(Loop(runner), threaded=self.device.type == "cpu")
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
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them."""
        several = isinstance(messages, (list, tuple)) and messages and isinstance(messages[0], (list, tuple))
        options = {"chat_template": chat_template, **template_options(chat_template_kwargs)}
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
        """Free the graphs, the cache and the weights."""
        if not self._driver.closed:
            self._driver.close()
            self._reception.grammars.close()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _scope(self, max_fan_out: int | None = None) -> Scope:
        self._driver.require_open()
        return Scope(self._reception, self._driver, max_fan_out)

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
