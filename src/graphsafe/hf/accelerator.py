"""Steps in between `generate` and `forward`, and sends each decode step through a graph."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import Cache, GenerationMixin, StaticCache

from graphsafe.errors import HazardError, InputError, first_line
from graphsafe.hf.mirror import Mirror, cannot_mirror, geometry_of, is_empty
from graphsafe.hf.pool import Pool
from graphsafe.hf.run_ahead import running_ahead
from graphsafe.runtime import Fallback, GraphStats, Opaque, graphed

Model = TypeVar("Model", bound=torch.nn.Module)
_MIRRORS_AT_ONCE = 2  # Guidance decodes two sequences in turn.
_REFUSED_OPTIONS = ("static", "data", "buckets", "borrow", "late_captures")
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus")
_MAX_HEADROOM = 512  # Tokens. More would slow every step, for an answer that may end early.
_FIXED_CACHES = ("static", "sliding_window", "hybrid", "hybrid_chunked")


class _Generation(threading.local):
    mirrors: list[Mirror] | None = None  # None outside `generate`.
    new_tokens: int | None = None


class Accelerator(Opaque):
    """What `accelerate` leaves at `model.graphsafe`."""

    def __init__(
        self, model: Any, forward: Callable[..., Any], generate: Callable[..., Any], options: dict[str, Any]
    ) -> None:
        self._model, self._forward, self._generate, self._options = model, forward, generate, options

        def decode_step(mirror_id: int, /, **inputs: Any) -> Any:
            return forward(**inputs)

        decode_step.__qualname__ = f"{type(model).__name__}.generate"
        self._step = graphed(decode_step, **options)
        self._pool, self._generation = Pool(self._step.clear), _Generation()
        undeclared = f"transformers does not declare {type(model).__name__} fit for a fixed cache"
        self._unfit = None if type(model)._can_compile_fullgraph else undeclared

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy serves the copy of the model, and starts with no graphs."""
        return Accelerator, (self._model, self._forward, self._generate, self._options)

    def stats(self) -> GraphStats:
        return self._step.stats()

    def explain(self, *, rerun: bool = False) -> str:
        return self._step.explain(rerun=rerun)

    def draw(self, path: str | os.PathLike[str]) -> None:
        self._step.draw(path)

    def clear(self) -> None:
        """Drop the graphs and their copies of the cache."""
        self._pool.clear()

    def remove(self) -> None:
        """Leave the model as it was."""
        self.clear()
        for name, original in (("forward", self._forward), ("generate", self._generate)):
            delattr(self._model, name)
            if getattr(self._model, name) != original:
                setattr(self._model, name, original)
        del self._model.graphsafe

    def _on_generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        generation, config = (
            self._generation,
            kwargs.get("generation_config") or self._model.generation_config,
        )
        outer = generation.mirrors, generation.new_tokens
        # A spare step must not reach the caller's own code.
        calls_back = len(args) > 1 or any(kwargs.get(name) for name in _CALLBACKS)
        calls_back = calls_back or any(
            it._forward_hooks or it._forward_pre_hooks for it in self._model.modules()
        )
        try:
            generation.mirrors, generation.new_tokens = (
                [],
                kwargs.get("max_new_tokens", config.max_new_tokens),
            )
            with running_ahead(not calls_back):
                return self._generate(*args, **_without_compiling(kwargs, config))
        finally:
            mirrors, (generation.mirrors, generation.new_tokens) = generation.mirrors, outer
            for mirror in mirrors or ():
                self._pool.give_back(mirror)

    def _on_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = next((name for name, value in kwargs.items() if isinstance(value, Cache)), None)
        tokens = kwargs.get("decoder_input_ids" if self._model.config.is_encoder_decoder else "input_ids")
        decodes = tokens is not None and tokens.shape[1:] == (1,) and not args
        if self._generation.mirrors is None or name is None or not decodes:
            return self._forward(*args, **kwargs)
        cache = kwargs[name]
        if isinstance(getattr(cache, "self_attention_cache", cache), StaticCache):  # The caller's own.
            return self._step(id(cache), **kwargs)
        mirror = None if is_empty(cache) else self._mirror_for(cache, kwargs)
        if mirror is None:
            return self._forward(**kwargs)
        length = cache.get_seq_length()
        mirror.move_to(length)
        try:
            output = self._step(
                id(mirror), **{**kwargs, **self._fixed_inputs(mirror, kwargs, length), name: mirror.cache}
            )
        except HazardError:
            raise
        except (RuntimeError, TypeError, AttributeError) as error:
            output = self._forward(**kwargs)  # If the buffers were not to blame, this raises it again.
            self._unfit = f"the model fails on a fixed cache: {first_line(error)}"
            return output
        mirror.show(cache, length + 1)
        for field, value in list(output.items()):
            if value is mirror.cache:
                output[field] = cache
        if "encoder_last_hidden_state" in output:
            output["encoder_last_hidden_state"] = kwargs["encoder_outputs"][0]
        return output

    def _mirror_for(self, cache: Cache, kwargs: dict[str, Any]) -> Mirror | None:
        mirrors = self._generation.mirrors
        assert mirrors is not None
        old = next((mirror for mirror in mirrors if mirror.owner is cache), None)
        if old and not self._unfit and old.holds(cache) and cache.get_seq_length() < old.geometry.capacity:
            return old
        if obstacle := self._obstacle(cache, kwargs):
            self._step.decline(obstacle)
            return None
        headroom = min(self._generation.new_tokens or 1, _MAX_HEADROOM)
        if old:  # It was reordered or cropped, or it is full.
            headroom = max(old.geometry.capacity - cache.get_seq_length(), 1)
        geometry = geometry_of(cache, headroom, pads_source=self._pads_source)
        if old is None or old.geometry != geometry:
            done = [it for it in mirrors if it is old or it.owner is None]
            for mirror in done or mirrors[: 1 - _MIRRORS_AT_ONCE]:
                mirrors.remove(mirror)
                self._pool.give_back(mirror)
            mirrors.append(old := self._pool.take(geometry, cache))
        old.load(cache)
        return old

    @property
    def _pads_source(self) -> bool:
        """Only for text is `attention_mask` known to cover the encoder's output."""
        return self._model.main_input_name == "input_ids"

    def _obstacle(self, cache: Cache, kwargs: dict[str, Any]) -> Fallback | None:
        model, mask = self._model, kwargs.get(self._mask_name)
        remedy = "leave that option out"
        if self._unfit:
            reason, remedy = self._unfit, "none is known"
        elif found := cannot_mirror(cache):
            reason, remedy = (
                f"{found}, which has no fixed form",
                "use the default cache, if the model has a choice",
            )
        elif kwargs.get("output_attentions", model.config.output_attentions):
            reason = "output_attentions asks for tensors that grow with every step"
        elif not kwargs.get("return_dict", model.config.return_dict) or (
            mask is not None and getattr(mask, "ndim", 0) != 2
        ):
            reason = "this way of decoding passes a mask of its own, or asks for a tuple"
        else:
            return None
        code = inspect.unwrap(type(model).forward).__code__
        return Fallback("H27", reason, code.co_filename, code.co_firstlineno, remedy)

    @property
    def _mask_name(self) -> str:
        return "decoder_attention_mask" if self._model.config.is_encoder_decoder else "attention_mask"

    def _fixed_inputs(self, mirror: Mirror, kwargs: dict[str, Any], length: int) -> dict[str, Any]:
        fixed: dict[str, Any] = {}
        source_capacity = mirror.geometry.source_capacity
        mask = kwargs.get(self._mask_name)
        if mask is not None or not source_capacity:
            fixed[self._mask_name] = mirror.mask(mask, length)
        if source_capacity:
            encoded = kwargs["encoder_outputs"]
            states = mirror.padded("source", encoded[0], source_capacity)
            fixed["encoder_outputs"] = (
                (states,) if type(encoded) is tuple else type(encoded)(last_hidden_state=states)
            )
            if self._pads_source:
                mask = kwargs.get("attention_mask")
                mask = encoded[0].new_ones(encoded[0].shape[:2], dtype=torch.long) if mask is None else mask
                fixed["attention_mask"] = mirror.padded("source mask", mask, source_capacity)
        return fixed


def _without_compiling(kwargs: dict[str, Any], config: Any) -> dict[str, Any]:
    """With a fixed cache on a GPU, `generate` would turn on torch.compile."""
    if kwargs.get("cache_implementation", config.cache_implementation) in _FIXED_CACHES:
        return {**kwargs, "cache_implementation": "dynamic"}  # The same tokens, and no new graph each time.
    if any(isinstance(value, Cache) and value.is_compileable for value in kwargs.values()):
        return {**kwargs, "disable_compile": True}
    return kwargs


def accelerate(model: Model, **options: Any) -> Model:
    """Have a transformers model's own `generate` replay its decode steps. The options are `graphed`'s.

    It returns the model, whose `graphsafe` has `stats()`, `explain()`, `draw()`, `clear()` and `remove()`.
    """
    if not isinstance(model, torch.nn.Module) or not isinstance(model, GenerationMixin):
        raise InputError(
            f"accelerate needs a transformers model that can generate, not a {type(model).__name__}; "
            "graphed takes any module"
        )
    if refused := [name for name in options if name in _REFUSED_OPTIONS]:
        raise InputError(f"accelerate chooses {refused[0]} itself")
    target: Any = model
    if hasattr(target, "graphsafe"):
        if options == target.graphsafe._options:
            return model
        target.graphsafe.remove()
    target.graphsafe = Accelerator(target, target.forward, target.generate, options)

    # Methods, so that a deep copy binds them to the copy. `generate` reads the signature of `forward`.
    @functools.wraps(type(model).forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.graphsafe._on_forward(args, kwargs)

    @functools.wraps(type(target).generate)
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.graphsafe._on_generate(args, kwargs)

    target.forward, target.generate = types.MethodType(forward, model), types.MethodType(generate, model)
    return model
