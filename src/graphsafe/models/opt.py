"""OPT: learned positions, layer norms before or after each block, and sometimes a narrower embedding."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from graphsafe.cache.state import Variants
from graphsafe.layers.attention import Attention
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import MLP, Block, NormOfStream, add_all, state_of
from graphsafe.layers.linear import LayerNorm, Linear
from graphsafe.models.parts import Parts
from graphsafe.models.settings import activation_of, head_width_of
from graphsafe.models.weights import Weights

_ROOT = "model.decoder"
_UNUSED_POSITIONS = 2
_EPS = 1e-5


class Opt:
    expert_loads = ()
    variants = Variants()

    def __init__(self, config: Any, weights: Weights) -> None:
        parts = Parts(config, weights, eps=None)
        hidden, narrow, biased = config.hidden_size, config.word_embed_proj_dim, config.enable_bias
        norms_first, activation = config.do_layer_norm_before, activation_of(config, "activation_function")

        def norm(name: str) -> LayerNorm:
            if not config.layer_norm_elementwise_affine:
                return LayerNorm(None, None, _EPS)
            return LayerNorm(
                weights.take(f"{name}.weight", hidden), weights.take(f"{name}.bias", hidden), _EPS
            )

        def layer(_: int, at: str) -> list[Block]:
            norms = norm(f"{at}.self_attn_layer_norm"), norm(f"{at}.final_layer_norm")
            before = norms if norms_first else (None, None)
            heads, inner = parts.heads(), parts.channels(config.ffn_dim)
            own = heads * head_width_of(config)
            qkv = weights.linear({f"{at}.self_attn.{name}_proj": own for name in "qkv"}, hidden, biased)
            out = parts.out(f"{at}.self_attn.out_proj", own, biased)
            attention = Attention(Linear(*qkv, before[0]), out, parts.plane(heads), rope=None)
            up = Linear(*weights.linear({f"{at}.fc1": inner}, hidden, biased), before[1], activation)
            mlp = MLP(up, parts.out(f"{at}.fc2", inner, biased))
            if norms_first:
                return [attention, mlp]
            return [attention, NormOfStream(norms[0]), mlp, NormOfStream(norms[1])]

        self.vocab_size, self.context_length = config.vocab_size, config.max_position_embeddings
        positions = weights.take(
            f"{_ROOT}.embed_positions.weight", self.context_length + _UNUSED_POSITIONS, hidden
        )
        self.positions = positions[_UNUSED_POSITIONS:]
        self.blocks = parts.layers(layer, f"{_ROOT}.layers")
        has_last_norm = norms_first and not config._remove_final_layer_norm
        last_norm = norm(f"{_ROOT}.final_layer_norm") if has_last_norm else None
        self.widen = self.narrow = None
        if narrow != hidden:
            self.widen = Linear(weights.take(f"{_ROOT}.project_in.weight", hidden, narrow))
            self.narrow = Linear(weights.take(f"{_ROOT}.project_out.weight", narrow, hidden), norm=last_norm)
        self.vocabulary = parts.vocabulary(
            f"{_ROOT}.embed_tokens", None if self.narrow else last_norm, narrow
        )
        self.state = state_of(self.blocks)

    def forward(self, batch: Batch) -> Tensor:
        stream = self.vocabulary.embed(batch.token_ids)
        stream = self.widen(stream, batch.deterministic) if self.widen else stream
        return add_all(self.blocks, stream + functional.embedding(batch.positions, self.positions), batch)

    def empty_hidden(self, tokens: int) -> Tensor:
        return self.positions.new_empty(tokens, self.positions.shape[1])

    def write_logits(self, out: Tensor, hidden: Tensor, deterministic: bool) -> None:
        narrowed = self.narrow(hidden, deterministic) if self.narrow else hidden
        self.vocabulary.write_logits(out, narrowed, deterministic)
