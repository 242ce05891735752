"""Fixed buffers that stand in for a growing cache, so that every decode step has the same shapes.

The cache that `generate` made stays the truth. After each step its layers are views of the buffers, and
whatever replaces those views, as beam search does, is copied in before the next.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

_MIN_TOKENS, _MIN_SOURCE_TOKENS = 128, 64


class Geometry(NamedTuple):
    """What a graph of the decode step depends on, beside the model and its arguments."""

    capacity: int
    source_capacity: int
    layers: tuple[tuple[Any, ...], ...]


class _FixedLayer(cache_utils.CacheLayerMixin):
    is_compileable = True  # Which tells transformers never to drop the mask.

    def __init__(self, like: Any, capacity: int, position: Tensor) -> None:
        super().__init__()
        self.keys, self.values = (_blank(it, -2, capacity) for it in (like.keys, like.values))
        self.is_initialized, self.is_sliding, self.position = True, like.is_sliding, position

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """It is made whole."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        at = self.position[None]
        return self.keys.index_copy_(2, at, key_states), self.values.index_copy_(2, at, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Tensor:
        return self.position

    def get_max_length(self) -> int:
        return self.keys.shape[2]


def layers_of(cache: Any) -> tuple[list[Any], list[Any]]:
    """The layers of self-attention, and those of cross-attention."""
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        return cache.self_attention_cache.layers, cache.cross_attention_cache.layers
    return cache.layers, []


def is_empty(cache: Any) -> bool:
    """As it is for a prompt of one token."""
    return all(
        isinstance(it, cache_utils.CacheLayerMixin) and not it.is_initialized for it in layers_of(cache)[0]
    )


def cannot_mirror(cache: Any) -> str | None:
    halves = type(cache) is cache_utils.EncoderDecoderCache
    for part in (cache.self_attention_cache, cache.cross_attention_cache) if halves else (cache,):
        if type(part) is not cache_utils.DynamicCache or part.offloading:
            return f"the cache is a {type(part).__name__}{' that offloads' * getattr(part, 'offloading', 0)}"
        for layer in part.layers:
            plain = type(layer) in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
            if not plain or getattr(layer, "record_past", False):
                return f"the cache has a {type(layer).__name__}"
            if (
                not layer.get_seq_length()
                or layer.keys.ndim != 4
                or layer.keys.device != part.layers[0].keys.device
            ):
                return "the cache has empty layers, or layers on several devices"
    return None


def geometry_of(cache: Any, headroom: int, *, pads_source: bool) -> Geometry:
    own, cross = layers_of(cache)
    source = cross[0].keys.shape[2] if cross else 0
    if cross and pads_source:
        source = _round_up(source, _MIN_SOURCE_TOKENS)
    shapes = (
        (*it.keys.shape[:2], it.keys.shape[3], it.values.shape[3], it.keys.dtype, it.keys.device)
        for it in (*own, *cross)
    )
    return Geometry(_round_up(cache.get_seq_length() + headroom, _MIN_TOKENS), source, tuple(shapes))


class Mirror:
    def __init__(self, geometry: Geometry, like: Any) -> None:
        own, cross = layers_of(like)
        self.geometry = geometry
        self._owner: weakref.ref[Any] | None = None
        self._shown: list[Tensor] = []  # What the owner's layers held when they last matched the buffers.
        self._window = max(it.sliding_window for it in own) if all(it.is_sliding for it in own) else None
        self._padded: dict[str, tuple[Tensor, Tensor | None]] = {}
        with torch.inference_mode(False):  # Calls in either mode may write these.
            self._position = torch.zeros((), dtype=torch.long, device=own[0].keys.device)
            self._own = [_FixedLayer(layer, geometry.capacity, self._position) for layer in own]
            self.cache = cache_utils.Cache(layers=self._own)
            self._cross = [_filled_layer(layer, geometry.source_capacity) for layer in cross]
            if cross:
                self.cache = cache_utils.EncoderDecoderCache(
                    self.cache, cache_utils.Cache(layers=self._cross)
                )
        self.nbytes = sum(tensor.nbytes for tensor in _tensors([*self._own, *self._cross]))

    @property
    def owner(self) -> Any:
        return self._owner and self._owner()

    def holds(self, cache: Any) -> bool:
        own, cross = layers_of(cache)
        return self.owner is cache and all(map(is_, _tensors([*own, *cross]), self._shown))

    def load(self, cache: Any) -> None:
        own, cross = layers_of(cache)
        for fixed, layer in zip((*self._own, *self._cross), (*own, *cross), strict=True):
            end = layer.get_seq_length()
            for buffer, tensor in zip(_tensors([fixed]), _tensors([layer]), strict=True):
                start = end - tensor.shape[2]  # A sliding window has dropped what lies before.
                buffer[:, :, start:end] = tensor
                # A mask hides the rest, but would not hide another request's NaN.
                buffer[:, :, end:] = 0
                if start:
                    buffer[:, :, :start] = 0
        self._owner = weakref.ref(cache)

    def move_to(self, position: int) -> None:
        self._position.fill_(position)

    def mask(self, given: Tensor | None, position: int) -> Tensor:
        """Some models leave a window to the cache, which drops old keys. These buffers drop none."""
        if given is None:
            given = self._position.new_ones(len(self._own[0].keys), position + 1)
        mask = self.padded("mask", given, self.geometry.capacity)
        if self._window and position >= self._window:
            mask[:, : position + 1 - self._window] = 0
        return mask

    def padded(self, name: str, tensor: Tensor, capacity: int) -> Tensor:
        """A lasting buffer that begins with the tensor along dimension 1, and is zero after it."""
        buffer, source = self._padded.get(name, (None, None))
        if buffer is None or (buffer.dtype, buffer.shape[2:]) != (tensor.dtype, tensor.shape[2:]):
            with torch.inference_mode(False):
                buffer = _blank(tensor, 1, capacity)
        if source is not tensor:
            if source is None or source.shape[1] > tensor.shape[1]:
                buffer.zero_()
            buffer[:, : tensor.shape[1]] = tensor
        self._padded[name] = buffer, tensor
        return buffer

    def show(self, cache: Any, length: int) -> None:
        """Leave the cache as an eager step would have."""
        own, cross = layers_of(cache)
        for fixed, layer in zip(self._own, own, strict=True):
            kept = length
            if layer.is_sliding:
                layer.cumulative_length, kept = length, min(length, layer.sliding_window - 1)
            layer.keys, layer.values = (
                fixed.keys.narrow(2, length - kept, kept),
                fixed.values.narrow(2, length - kept, kept),
            )
        self._shown = _tensors([*own, *cross])

    def release(self) -> None:
        """Give the owner memory of its own, if it still exists."""
        for layer in layers_of(self.owner)[0] if self.owner is not None else ():
            if layer.is_initialized:
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        self._owner, self._shown = None, []
        self._padded = {name: (buffer, None) for name, (buffer, _) in self._padded.items()}


def _filled_layer(like: Any, capacity: int) -> Any:
    layer = cache_utils.DynamicLayer()
    layer.lazy_initialization(like.keys, like.values)
    layer.keys, layer.values = (_blank(it, -2, capacity) for it in (like.keys, like.values))
    return layer


def _blank(like: Tensor, dim: int, size: int) -> Tensor:
    shape = list(like.shape)
    shape[dim] = size
    return torch.zeros(shape, dtype=like.dtype, device=like.device)


def _tensors(layers: Sequence[Any]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def _round_up(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())
