"""Builds the shared layers from a checkpoint, by the tensor names that most families use.

A family's multipliers are folded into the weights that they follow, so that a step pays nothing for them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsafe.cache.state import KVPlane, LoopPlanes
from graphsafe.errors import CheckpointError
from graphsafe.layers.attention import Attention
from graphsafe.layers.block import MLP, Block
from graphsafe.layers.experts import Experts, Matrices
from graphsafe.layers.linear import Linear, RMSNorm
from graphsafe.layers.mamba import Mamba, MambaSettings
from graphsafe.models.decoder import Decoder
from graphsafe.models.rope import rope_of
from graphsafe.models.settings import activation_of, head_width_of, number_of, size_of
from graphsafe.models.weights import Weights

_MAX_TOP_K = 64
_ENDLESS_CONTEXT = 1 << 20  # For a model that has no positions.


class Parts:
    def __init__(self, config: Any, weights: Weights, eps: str = "rms_norm_eps") -> None:
        self.config, self.weights, self.hidden = config, weights, config.hidden_size
        self._eps = number_of(config, eps, least=0)
        self._expert_loads: list[Tensor] = []

    def layers(self, root: str = "model") -> list[str]:
        return [f"{root}.layers.{index}" for index in range(self.config.num_hidden_layers)]

    def norm(self, name: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(self.weights.take(f"{name}.weight", size or self.hidden), self._eps)

    def scale(self, linear: Linear, factor: float, rows: slice = slice(None), *, before: float = 1.0) -> None:
        """Multiply these outputs by `factor`, and the input that they see by `before`."""
        self.weights.scale(linear.weight[rows], factor * before)
        if linear.bias is not None:
            self.weights.scale(linear.bias[rows], factor)

    def out(self, name: str, inputs: int, bias: bool, factor: float = 1.0) -> Linear:
        """A projection back to the stream."""
        linear = Linear(*self.weights.linear({name: self.hidden}, inputs, bias))
        self.scale(linear, factor)
        return linear

    def plane(self, *, looped: bool) -> KVPlane | LoopPlanes:
        plane = KVPlane(self.config.num_key_value_heads, head_width_of(self.config), self.weights.dtype)
        return LoopPlanes(plane, self.config.loops) if looped and not self.config.shared_plane else plane

    def attention(
        self,
        at: str,
        norm: RMSNorm | None,
        *,
        qkv_bias: bool,
        out_bias: bool,
        head_norms: bool = False,
        sinks: bool = False,
        window: int | None = None,
        in_factor: float = 1.0,
        key_factor: float = 1.0,
        out_factor: float = 1.0,
        looped: bool = False,
    ) -> Attention:
        heads, kv_heads = self.config.num_attention_heads, size_of(self.config, "num_key_value_heads")
        if heads % kv_heads:
            raise CheckpointError(f"config.json: {kv_heads} key-value heads do not divide {heads} heads")
        width = head_width_of(self.config)
        sizes = {f"{at}.{name}_proj": width * (heads if name == "q" else kv_heads) for name in "qkv"}
        qkv = Linear(*self.weights.linear(sizes, self.hidden, qkv_bias), norm)
        self._scale_parts(qkv, list(sizes.values()), (1.0, key_factor, 1.0), in_factor)
        return Attention(
            qkv,
            self.out(f"{at}.o_proj", heads * width, out_bias, out_factor),
            self.plane(looped=looped),
            self.norm(f"{at}.q_norm", width) if head_norms else None,
            self.norm(f"{at}.k_norm", width) if head_norms else None,
            window,
            self.weights.take(f"{at}.sinks", heads, dtype=torch.float32) if sinks else None,
        )

    def mlp(
        self, at: str, norm: RMSNorm | None, *, bias: bool = False, factors: Sequence[float] = (1.0, 1.0)
    ) -> MLP:
        """`factors` multiply the gate before its activation, and the result."""
        inner = self.config.intermediate_size
        up = self.gated({f"{at}.gate_proj": inner, f"{at}.up_proj": inner}, norm, bias)
        self.scale(up, factors[0], slice(inner))
        return MLP(up, self.out(f"{at}.down_proj", inner, bias, factors[1]))

    def gated(self, outputs: Mapping[str, int], norm: RMSNorm | None, bias: bool = False) -> Linear:
        activation = activation_of(self.config, "hidden_act")
        return Linear(*self.weights.linear(outputs, self.hidden, bias), norm, activation, gated=True)

    def mamba(
        self,
        at: str,
        norm: RMSNorm,
        settings: MambaSettings,
        *,
        in_bias: bool,
        tap_bias: bool,
        out_bias: bool,
        normed: bool = True,
        in_factor: float = 1.0,
        factors: Sequence[float] = (1.0,) * 5,
        out_factor: float = 1.0,
    ) -> Mamba:
        """`factors` multiply the gate, x, B, C and the steps."""
        weights, inner, shared = self.weights, settings.inner_width, settings.groups * settings.state_size
        sizes = [inner, inner, shared, shared, settings.heads]
        into = Linear(*weights.linear({f"{at}.in_proj": sum(sizes)}, self.hidden, in_bias), norm)
        self._scale_parts(into, sizes, factors, in_factor)
        taps = weights.empty(settings.taps, settings.channels)
        weights.place(f"{at}.conv1d.weight", taps.T.unsqueeze(1))
        step_bias, log_rate, skip = (
            weights.take(f"{at}.{name}", settings.heads, dtype=torch.float32)
            for name in ("dt_bias", "A_log", "D")
        )
        return Mamba(
            settings,
            into,
            taps,
            weights.take(f"{at}.conv1d.bias", settings.channels) if tap_bias else None,
            step_bias,
            log_rate,
            skip,
            self.norm(f"{at}.norm", inner) if normed else None,
            self.out(f"{at}.out_proj", inner, out_bias, out_factor),
        )

    def experts(
        self,
        router: str,
        norm: RMSNorm,
        up: Matrices,
        down: Matrices,
        *,
        router_bias: bool = False,
        **options: Any,
    ) -> Experts:
        count = len(up.weight)
        top_k = size_of(self.config, "num_experts_per_tok", most=min(count, _MAX_TOP_K))
        options.setdefault("activation", activation_of(self.config, "hidden_act"))
        scores = Linear(*self.weights.linear({router: count}, self.hidden, router_bias), norm)
        experts = Experts(norm, scores, up, down, top_k, **options)
        self._expert_loads.append(experts.loads)
        return experts

    def decoder(
        self,
        blocks: Sequence[Block],
        *,
        embedding: str = "model.embed_tokens",
        norm: str = "model.norm",
        rotary: bool = True,
        logit_factor: float = 1.0,
        **options: Any,
    ) -> Decoder:
        config, weights, last_norm = self.config, self.weights, self.norm(norm)
        rope, length = None, getattr(config, "max_position_embeddings", None) or _ENDLESS_CONTEXT
        if rotary:
            rope, length = rope_of(config, head_width_of(config), weights.device)
        table, head = weights.embedding_and_head(
            f"{embedding}.weight", config.vocab_size, self.hidden, tied=config.tie_word_embeddings
        )
        weights.scale(last_norm.gain, logit_factor)
        return Decoder(
            table, blocks, Linear(head, norm=last_norm), rope, length, self._expert_loads, **options
        )

    def _scale_parts(
        self, linear: Linear, sizes: Sequence[int], factors: Sequence[float], before: float
    ) -> None:
        start = 0
        for size, factor in zip(sizes, factors, strict=True):
            self.scale(linear, factor, slice(start, start + size), before=before)
            start += size
