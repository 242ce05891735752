"""Puts one rank's engine together. All that can be refused is refused before any weight is loaded."""

from __future__ import annotations

import json
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from graphsafe.cache.allocator import pages_for
from graphsafe.cache.state import is_recurrent
from graphsafe.engine import placement
from graphsafe.engine.defaults import Defaults, read_defaults
from graphsafe.engine.executor import Executor
from graphsafe.engine.limits import Limits
from graphsafe.engine.loading import Models
from graphsafe.engine.memory import plan_memory
from graphsafe.engine.ranks.follower import Follower
from graphsafe.engine.ranks.leader import Leader
from graphsafe.engine.settings import Arguments, Settings
from graphsafe.engine.speculation import Speculation
from graphsafe.engine.step import DeviceStep
from graphsafe.engine.tokenizer import Tokenizer
from graphsafe.errors import CheckpointError, InputError
from graphsafe.models.checkpoint import Checkpoint
from graphsafe.models.layout import Layout
from graphsafe.models.looped import Looped

_OFFLOADED_TOKENS = 16_384  # Whoever moves experts to the host has no room for a large cache.


class Assembled(NamedTuple):
    executor: Executor
    dtype: torch.dtype
    tokenizer: Tokenizer | None
    defaults: Defaults


def assemble(arguments: Arguments) -> Assembled:
    """On any rank but the first it never returns: it takes that one's orders, and then exits."""
    if (launch := arguments.launch()) is None:
        return _assemble(arguments, None)
    if launch.rank:
        with Follower(launch) as follower:
            follower.follow(_assemble(arguments, follower).executor)
        raise SystemExit(0)
    with Leader(launch) as leader:
        assembled = _assemble(arguments, leader)
        leader.lead(assembled.executor)
    return assembled


def _assemble(arguments: Arguments, team: Leader | Follower | None) -> Assembled:
    settings = Settings(arguments, team.launch if team else None)
    checkpoint, drafting = Checkpoint(arguments.model, arguments.revision), settings.drafting
    checkpoint.set_loops(settings.loops, shared_plane=settings.shared_plane)
    layers = settings.device_map.by_layer(checkpoint.config.num_hidden_layers) if settings.device_map else ()
    layout = Layout(settings.device, layers, settings.host_expert_layers, team.ranks if team else None)
    tokenizer = Tokenizer.load(checkpoint.folder, checkpoint.config)
    defaults = read_defaults(checkpoint, tokenizer)
    dtype = settings.dtype or placement.default_dtype(checkpoint.config, settings.device, layers)
    if team:
        with suppress(CheckpointError):  # By the config alone first, before any download.
            _require_divisible(checkpoint, dtype, team.ranks.size, dummy=True)
        _require_divisible(checkpoint, dtype, team.ranks.size, dummy=settings.dummy)
    models = Models(checkpoint, drafting.model if drafting else None, dtype, layout, dummy=settings.dummy)
    if settings.host_expert_layers and not models.target.model.expert_loads:
        raise InputError(f"cpu_moe needs a model with experts, and this {checkpoint.family} has none")
    wanted = _wanted_limits(settings, models)
    speculation = drafting.fit(models, settings.step_tokens, defaults.end_tokens) if drafting else None
    if team:
        facts = _facts(settings, checkpoint, dtype, layout.device, wanted, speculation)
        team.meet(arguments, layout.device, facts, shares_cores=models.uses_host)
    modest_tokens = max(_OFFLOADED_TOKENS, settings.max_length or 0) if settings.host_expert_layers else None
    limits = plan_memory(
        models.outlines, wanted, settings.utilization, modest_tokens, team.launch.local_size if team else 1
    )
    if team:
        pages, slots = team.least([limits.pages, limits.slots])
        limits = replace(limits, pages=pages, slots=slots)
    (model, weights), draft = models.load()
    step = DeviceStep(
        model,
        limits,
        layout.device,
        piecewise=settings.graphs == "piecewise",
        speculation=speculation,
        draft=draft,
        away=weights.away,
        ranks=layout.ranks,
    )
    executor = Executor(step, graphs=settings.graphs, streams=settings.streams, uses_host=models.uses_host)
    return Assembled(executor, dtype, tokenizer, defaults)


def _require_divisible(checkpoint: Checkpoint, dtype: torch.dtype, size: int, *, dummy: bool) -> None:
    divisions = checkpoint.outline(dtype, dummy=dummy).weights.divisions
    if faulty := next((it for it in divisions if not it.allows(size)), None):
        most = min(it.count for it in divisions if not it.may_repeat)
        sizes = [str(each) for each in range(1, most + 1) if all(it.allows(each) for it in divisions)]
        raise InputError(
            f"tensor_parallel_size={size} does not divide the model's {faulty.count} {faulty.name}; "
            f"the sizes that would work are {', '.join(sizes)}"
        )


def _wanted_limits(settings: Settings, models: Models) -> Limits:
    model = models.target.model
    if (settings.max_length or 0) > model.context_length:
        raise InputError(
            f"max_model_len={settings.max_length} exceeds the model's context of {model.context_length}"
        )
    return Limits(
        pages_for(settings.cache_tokens or 0),
        settings.slots,
        settings.step_tokens,
        settings.max_length or model.context_length,
        # A shared plane keeps only the last loop's keys, and a prompt needs all.
        shares=settings.shares and not settings.shared_plane,
        recurrent=is_recurrent(model.state),
        looped=isinstance(model, Looped),
        drafts=settings.drafting.drafts if settings.drafting else 0,
        deterministic=settings.given.deterministic,
    )


def _facts(
    settings: Settings,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    wanted: Limits,
    speculation: Speculation | None,
) -> dict[str, str]:
    """What must be alike on all ranks. Each samples for itself, so they must even round alike."""
    facts: dict[str, object] = {
        name: getattr(settings.given, name)
        for name in ("graphs", "load_format", "loops", "loop_cache", "cpu_moe")
    }
    facts |= {
        "the checksum of config.json": zlib.crc32(json.dumps(checkpoint.raw_config, sort_keys=True).encode()),
        "dtype": dtype,
        "streams": settings.streams,
        "max_model_len": wanted.max_length,
        "max_num_batched_tokens": wanted.step_tokens,
        "enable_prefix_caching": wanted.shares,
        "speculative_config": speculation
        and (speculation.method, speculation.drafts, speculation.lookup, sorted(speculation.fences)),
        "the version of torch": torch.__version__,
        "the kind of device": (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else torch.backends.cpu.get_cpu_capability()
        ),
    }
    return {name: str(value) for name, value in facts.items()}
