"""OPT: learned positions, layer norms before or after each block, and sometimes a narrower embedding."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from graphsafe.cache.state import KVPlane, Variants
from graphsafe.layers.attention import Attention
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import MLP
from graphsafe.layers.linear import LayerNorm, Linear
from graphsafe.models.settings import activation_of, head_width_of
from graphsafe.models.weights import Weights

_ROOT = "model.decoder"
_UNUSED_POSITIONS = 2
_EPS = 1e-5


class Opt:
    expert_loads = ()
    variants = Variants()

    def __init__(self, config: Any, weights: Weights) -> None:
        hidden, narrow, biased = config.hidden_size, config.word_embed_proj_dim, config.enable_bias
        norms_first, activation = config.do_layer_norm_before, activation_of(config, "activation_function")

        def norm(name: str) -> LayerNorm:
            if not config.layer_norm_elementwise_affine:
                return LayerNorm(None, None, _EPS)
            return LayerNorm(
                weights.take(f"{name}.weight", hidden), weights.take(f"{name}.bias", hidden), _EPS
            )

        def layer(at: str) -> tuple[Attention, MLP, tuple[LayerNorm, LayerNorm] | None]:
            norms = norm(f"{at}.self_attn_layer_norm"), norm(f"{at}.final_layer_norm")
            before = norms if norms_first else (None, None)
            qkv = weights.linear({f"{at}.self_attn.{name}_proj": hidden for name in "qkv"}, hidden, biased)
            out = weights.linear({f"{at}.self_attn.out_proj": hidden}, hidden, biased)
            up = weights.linear({f"{at}.fc1": config.ffn_dim}, hidden, biased)
            down = weights.linear({f"{at}.fc2": hidden}, config.ffn_dim, biased)
            plane = KVPlane(config.num_attention_heads, head_width_of(config), weights.dtype)
            attention = Attention(Linear(*qkv, before[0]), Linear(*out), plane)
            return (
                attention,
                MLP(Linear(*up, before[1], activation), Linear(*down)),
                None if norms_first else norms,
            )

        self.vocab_size, self.context_length = config.vocab_size, config.max_position_embeddings
        self.embedding, head = weights.embedding_and_head(
            f"{_ROOT}.embed_tokens.weight", self.vocab_size, narrow, tied=config.tie_word_embeddings
        )
        positions = weights.take(
            f"{_ROOT}.embed_positions.weight", self.context_length + _UNUSED_POSITIONS, hidden
        )
        self.positions = positions[_UNUSED_POSITIONS:]
        self.layers = [layer(f"{_ROOT}.layers.{index}") for index in range(config.num_hidden_layers)]
        has_last_norm = norms_first and not config._remove_final_layer_norm
        last_norm = norm(f"{_ROOT}.final_layer_norm") if has_last_norm else None
        self.widen = self.narrow = None
        if narrow != hidden:
            self.widen = Linear(weights.take(f"{_ROOT}.project_in.weight", hidden, narrow))
            self.narrow = Linear(weights.take(f"{_ROOT}.project_out.weight", narrow, hidden), norm=last_norm)
        self.head = Linear(head, norm=None if self.narrow else last_norm)
        self.state = [attention.plane for attention, _, _ in self.layers]

    def forward(self, batch: Batch) -> Tensor:
        stream = functional.embedding(batch.token_ids, self.embedding)
        stream = self.widen(stream) if self.widen else stream
        stream = stream + functional.embedding(batch.positions, self.positions)
        for attention, mlp, norms_after in self.layers:
            for index, block in enumerate((attention, mlp)):
                block.add_to(stream, batch)
                stream = norms_after[index](stream) if norms_after else stream
        return stream

    def empty_hidden(self, tokens: int) -> Tensor:
        return self.positions.new_empty(tokens, self.positions.shape[1])

    def write_logits(self, out: Tensor, hidden: Tensor) -> None:
        self.head.write(out, self.narrow(hidden) if self.narrow else hidden)
