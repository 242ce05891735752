"""What streams gain and cost in `graphed`, beside the serial graph of the same function in the same run."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from graphsafe.bench.catalog import PROGRAMS, Job
from graphsafe.bench.peer import random_model
from graphsafe.bench.results import Row
from graphsafe.bench.runtime import seconds_a_call, wait_for
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.subject import Setup, Subject
from graphsafe.bench.timing import in_turns
from graphsafe.errors import InputError, require_choice
from graphsafe.runtime import GraphStats, graphed

_CONTENDERS: tuple[int | str, ...] = (1, "auto", 4)
_SETTLING_CALLS = 32  # Enough for "auto" to decide.
_CACHE_TOKENS = 384
_WHISPER_BASE = {"d_model": 512, "encoder_layers": 6, "decoder_layers": 6, "encoder_ffn_dim": 2048}
_WHISPER_BASE |= {"decoder_ffn_dim": 2048, "encoder_attention_heads": 8, "decoder_attention_heads": 8}


class Program(NamedTuple):
    function: Callable[[torch.Tensor], Any]
    new_input: Callable[[], torch.Tensor]
    state: list[torch.Tensor] | None = None
    rewind: Callable[[], None] = lambda: None  # Called at least every `most_calls`.
    most_calls: int = 1 << 30


class Programs:
    """Unmodified models with random weights. A program that has state gets its own each time it is made."""

    def __init__(self, device: torch.device, dtype: torch.dtype, batch: int = 1) -> None:
        self._device, self._dtype, self._batch = device, dtype, batch

    def maker(self, name: str) -> Callable[[], Program]:
        with self._device:
            if name in SHAPES:
                config = transformers.AutoConfig.for_model(**SHAPES[name])
                return partial(self._decode_step, random_model(config, self._dtype, self._device))
            program = getattr(self, f"_{name}")()
        return lambda: program

    def _decode_step(self, model: Any) -> Program:
        cache = transformers.StaticCache(model.config, _CACHE_TOKENS)
        new_input = self._tokens(1)
        model(new_input(), past_key_values=cache)  # The first call allocates the cache.
        cache.reset()
        state = [it for layer in cache.layers for it in (layer.keys, layer.values)]
        return Program(
            lambda token: model(token, past_key_values=cache).logits, new_input, state, cache.reset, 192
        )

    def _inception(self) -> Program:
        from torchvision.models import inception_v3

        model = inception_v3(aux_logits=False, init_weights=False)
        return Program(self._ready(_with_live_activations(model)), self._normal(3, 299, 299))

    def _resnet(self) -> Program:
        model = self._ready(transformers.ResNetModel(transformers.ResNetConfig()))
        return Program(lambda image: model(image).pooler_output, self._normal(3, 224, 224))

    def _bert(self) -> Program:
        model = self._ready(transformers.BertModel(transformers.BertConfig()))
        return Program(lambda ids: model(ids).last_hidden_state, self._tokens(64))

    def _whisper(self) -> Program:
        model = self._ready(transformers.WhisperModel(transformers.WhisperConfig(**_WHISPER_BASE)))
        text = self._tokens(32)()
        return Program(
            lambda audio: model(audio, decoder_input_ids=text, use_cache=False).last_hidden_state,
            self._normal(80, 3000),
        )

    def _small(self) -> Program:
        return Program(lambda x: x.sin() + x.cos() + x.tanh(), self._normal(1024))

    def _deep(self) -> Program:
        """A hundred blocks of four branches, with 16 MiB a tensor in 16 bits."""
        branches = [self._ready(torch.nn.Linear(1024, 1024)) for _ in range(4)]

        def blocks(x: torch.Tensor) -> torch.Tensor:
            for _ in range(100):
                x = torch.cat([branch(x).tanh()[..., :256] for branch in branches], -1)
            return x

        return Program(blocks, self._normal(8192 if self._device.type == "cuda" else 16, 1024))

    def _ready(self, model: Any) -> Any:
        return model.to(self._device, self._dtype).eval()

    def _normal(self, *shape: int) -> Callable[[], torch.Tensor]:
        return partial(torch.randn, self._batch, *shape, device=self._device, dtype=self._dtype)

    def _tokens(self, length: int) -> Callable[[], torch.Tensor]:
        return partial(torch.randint, 30_000, (self._batch, length), device=self._device)


def _with_live_activations(model: torch.nn.Module) -> torch.nn.Module:
    """With torch's default weights, the input would fade to nothing on its way through."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    return model


@torch.no_grad()
def calls(subject: Subject, job: Job) -> Iterator[Row]:
    name, device = require_choice("the model for streams", subject.name, PROGRAMS), subject.setup.device
    if name == "inception" and importlib.util.find_spec("torchvision") is None:
        raise InputError("inception needs torchvision, which is not installed")
    subject.release()
    program = Programs(device, subject.setup.dtype).maker(name)()
    steps, x = [graphed(program.function, streams=it, strict=True) for it in _CONTENDERS], program.new_input()
    results = []
    for step in steps:
        program.rewind()
        for _ in range(_SETTLING_CALLS):
            result = step(x)
            wait_for(device)
        results.append(result)
    if not (results[0].isfinite().all() and all(torch.equal(it, results[0]) for it in results)):
        raise RuntimeError(f"{name} does not give the same finite result on every number of streams")

    def timed(step: Callable[[torch.Tensor], Any]) -> float:
        program.rewind()
        return seconds_a_call(partial(step, x), device, most_calls=program.most_calls) * 1e6

    times = in_turns(job, *(partial(timed, step) for step in steps), warm_ups=0)
    yield _row("a call", "us", times, [step.stats() for step in steps])


@torch.no_grad()
def planning(subject: Subject, job: Job) -> Iterator[Row]:
    for operations in (2_000, 20_000):
        yield _planning(operations, subject.setup, job)


def _planning(operations: int, setup: Setup, job: Job) -> Row:
    """The call that captures. All that it takes beyond the serial one is the price of planning."""
    weights = [setup.random(64) for _ in range(operations // 5)]

    def diamonds(x: torch.Tensor) -> list[torch.Tensor]:
        kept = []
        for weight in weights:
            x = x.sin() * x.cos() + x * weight
            kept.append(x)
        return kept

    stats: dict[int | str, GraphStats] = {}

    def capture(streams: int | str) -> float:
        step, x = graphed(diamonds, streams=streams, strict=True), setup.random(64)
        step(x)
        started = time.perf_counter()
        step(x)
        wait_for(setup.device)
        seconds, stats[streams] = time.perf_counter() - started, step.stats()
        return seconds

    # The first capture of a burst collects garbage, so it must not be one that is timed.
    graphed(torch.neg).prepare([setup.random(1)])
    times = in_turns(job, *(partial(capture, it) for it in _CONTENDERS), warm_ups=0)
    return _row(f"capturing {operations:,} operations", "s", times, [*stats.values()])


def _row(figure: str, unit: str, times: list[float], stats: list[GraphStats]) -> Row:
    """The serial graph comes first, so that each ratio is a gain."""
    against = {f"streams={streams}": it for streams, it in zip(_CONTENDERS[1:], times[1:], strict=True)}
    memory = max(it.bytes for it in stats) / max(stats[0].bytes, 1)
    notes = {"streams": [it.streams for it in stats], "memory_ratio": memory}
    return Row(f"{figure}, streams=1", unit, times[0], against, notes)
