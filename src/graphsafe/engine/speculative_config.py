"""Reads `speculative_config`, and refuses what cannot be done before anything is loaded."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphsafe.cache.state import is_recurrent
from graphsafe.engine.loading import Models
from graphsafe.engine.speculation import Speculation
from graphsafe.errors import InputError, brief, require_choice, require_integer, require_number
from graphsafe.kernels.drafts import MAX_DRAFTS
from graphsafe.models.looped import Looped
from graphsafe.models.model import Model
from graphsafe.models.weights import Weights

_MAX_LOOKUP, _USUAL_LOOKUP = 32, 8
_COMMON_KEYS = "method", "num_speculative_tokens", "step_cost"
_OWN_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("model",),
    "self": ("draft_loops",),
}
_log = logging.getLogger("graphsafe")


@dataclass(frozen=True)
class _Costs:
    """Fitted to an H100 and to a two-core CPU."""

    ridge_tokens: int
    layer_bytes: int  # What could be read in the time that a layer's launches take.
    # What a step costs once it has more than one token, and so other kernels: its reads, and its launches.
    several_tokens: tuple[float, float]
    experts_per_draft: float  # Each draft reads experts of its own.
    with_recurrence: float


_COSTS = {
    "cuda": _Costs(256, 36 << 20, (1.0, 2.1), 0.28, 1.1),
    "cpu": _Costs(26, 1 << 20, (2.15, 2.15), 0.05, 1.1),
}


class SpeculativeConfig:
    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping):
            raise InputError(f"speculative_config must be a dict, not {brief(given)}")
        self._given = options = {key: value for key, value in given.items() if value is not None}
        if options.get("model") in ("ngram", "[ngram]"):  # vLLM's older spelling.
            del options["model"]
            options.setdefault("method", "ngram")
        implied = "draft_model" if "model" in options else None
        self.method: Any = require_choice(
            "speculative_config's method", options.get("method", implied), _OWN_KEYS
        )
        keys = _COMMON_KEYS + _OWN_KEYS[self.method]
        if unknown := [key for key in options if key not in keys]:
            raise InputError(
                f"speculative_config's {self.method!r} takes {', '.join(keys)}, not {brief(unknown[0])}"
            )
        self.drafts = self._integer("num_speculative_tokens", None, 1, MAX_DRAFTS)
        shortest = self._integer("prompt_lookup_min", 1, 1, _MAX_LOOKUP)
        longest = self._integer("prompt_lookup_max", max(shortest, _USUAL_LOOKUP), shortest, _MAX_LOOKUP)
        self._lookup, self._step_cost = (shortest, longest), options.get("step_cost")
        if self._step_cost is not None:
            require_number("speculative_config's step_cost", self._step_cost, 0, 1e6)
        self.model: str | os.PathLike[str] | None = options.get("model")
        if self.method == "draft_model" and not (self.model and isinstance(self.model, (str, os.PathLike))):
            raise InputError(
                "speculative_config with method 'draft_model' needs a model: a hub name or a folder"
            )

    def fit(self, models: Models, step_tokens: int, end_tokens: frozenset[int]) -> Speculation:
        target, draft, model = models.target, models.draft, models.target.model
        if step_tokens <= self.drafts:
            raise InputError(
                f"num_speculative_tokens={self.drafts} must be less than max_num_batched_tokens={step_tokens}"
            )
        if isinstance(model, Looped) and model.shared_plane:
            raise InputError("speculative_config needs a plane for each depth, so not loop_cache='shared'")
        if any(is_recurrent(it.state) for it in target.weights.away):
            raise InputError(
                "speculative_config cannot be combined with a device_map that takes recurrent (Mamba) layers "
                "off the main device"
            )
        costs, draft_cost = _COSTS["cpu" if models.uses_host else "cuda"], 0.0
        if draft:
            _check_draft(draft.model, model)
            draft_cost = _step_bytes(*draft, costs) / _step_bytes(*target, costs)
        recurrent = is_recurrent(model.state)
        verify_cost = 1 + costs.experts_per_draft * self.drafts * bool(model.expert_loads)
        verify_cost *= costs.with_recurrence if recurrent else 1
        lone_row_cost = _step_bytes(*target, costs, *costs.several_tokens) / _step_bytes(*target, costs)
        speculation = Speculation(
            self.method,
            self.drafts,
            self._lookup,
            self._draft_loops(model) if self.method == "self" else 0,
            model.loops if isinstance(model, Looped) else 1,
            frozenset(it for it in end_tokens if recurrent and it < model.vocab_size),
            (draft or target).model.context_length,
            self._step_cost,
            verify_cost,
            lone_row_cost,
            costs.ridge_tokens,
            draft_cost,
        )
        _warn_if_idle(speculation, model)
        return speculation

    def _draft_loops(self, model: Model) -> int:
        if not isinstance(model, Looped) or model.loops < 2:
            raise InputError(
                "speculative_config's method 'self' needs a looped model with at least two loops; "
                "use 'ngram' or 'draft_model'"
            )
        return self._integer(
            "draft_loops", min(max(2, model.loops // 4), model.loops - 1), 1, model.loops - 1
        )

    def _integer(self, key: str, default: int | None, least: int, most: int) -> int:
        return require_integer(f"speculative_config's {key}", self._given.get(key, default), least, most)


def _warn_if_idle(speculation: Speculation, model: Model) -> None:
    if (cost := speculation.cost(1)) > (most := speculation.drafts + 1):
        _log.warning(
            "speculative_config: a lone request will get no drafts, since a step for at most %d tokens is "
            "expected to cost %.1f plain ones; set step_cost to overrule that", most, cost,
        )  # fmt: skip
    if isinstance(model, Looped) and model.gate is not None and model.exit_threshold < 1:
        _log.warning(
            "speculative_config: requests that may exit early get no drafts, and config.json makes that the "
            "default; pass exit_threshold=1"
        )


def _check_draft(draft: Model, target: Model) -> None:
    if isinstance(draft, Looped):
        raise InputError("speculative_config: a looped model cannot be the draft model")
    if is_recurrent(draft.state):
        raise InputError(
            "speculative_config: a model with recurrent (Mamba) layers cannot be the draft model"
        )
    if draft.vocab_size != target.vocab_size:
        raise InputError(
            f"speculative_config: the draft model's vocabulary has {draft.vocab_size:,} tokens, "
            f"and must be the target's, of {target.vocab_size:,}"
        )


def _step_bytes(
    model: Model, weights: Weights, costs: _Costs, reads: float = 1, launches: float = 1
) -> float:
    loops = model.loops if isinstance(model, Looped) else 1
    return loops * (reads * weights.nbytes + launches * len(model.state) * costs.layer_bytes)
