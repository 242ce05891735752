"""Small random Ouro and Huginn checkpoints in their published layouts, and an oracle for them.

The oracle is written from the models' formulas, in plain torch. It has no cache: a token costs a whole pass.
"""

import json
import math
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import silu

from graphsafe.layers.random_start import random_start

CONFIGS = {
    "ouro": {
        "model_type": "ouro", "architectures": ["OuroForCausalLM"], "vocab_size": 263, "hidden_size": 64,
        "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2,
        "head_dim": 32, "hidden_act": "silu", "rms_norm_eps": 1e-3, "rope_theta": 500.0, "rope_scaling": None,
        "max_position_embeddings": 256, "total_ut_steps": 4, "early_exit_threshold": 1.0,
        "tie_word_embeddings": False, "use_sliding_window": False, "sliding_window": None,
        "layer_types": ["full_attention"] * 2, "max_window_layers": 2, "use_cache": True, "bos_token_id": 0,
        "eos_token_id": 0, "attention_dropout": 0.0, "initializer_range": 0.02, "torch_dtype": "bfloat16",
        "auto_map": {"AutoModelForCausalLM": "modeling_ouro.OuroForCausalLM"},
    },
    "huginn": {
        "model_type": "huginn_raven", "architectures": ["RavenForCausalLM"], "n_embd": 72, "n_heads": 3,
        "intermediate_size": 80, "n_layers": 3, "n_layers_in_prelude": 1, "n_layers_in_recurrent_block": 1,
        "n_layers_in_coda": 1, "mean_recurrence": 5, "block_size": 256, "vocab_size": 263,
        "padded_vocab_size": 263, "norm_eps": 1e-3, "rope_base": 500, "qk_bias": True, "bias": False,
        "tie_embeddings": True, "injection_type": "linear", "state_init": "like-init", "eos_token_id": 2,
        "sampling_scheme": "poisson-lognormal-filling", "init_strategy": "takase", "nonlin_name": "SiLU",
        "torch_dtype": "float32", "mean_backprop_depth": 8, "auto_map": {"AutoConfig": "raven.RavenConfig"},
    },
}  # fmt: skip
THRESHOLDS = {"ouro": 0.75, "huginn": 0.36}  # At these, the small models' tokens exit at several depths.


def _ouro_shapes(c):
    d, inner, heads = c.hidden_size, c.intermediate_size, c.num_attention_heads * c.head_dim
    shapes = {"model.embed_tokens.weight": (c.vocab_size, d), "lm_head.weight": (c.vocab_size, d)}
    shapes |= {"model.norm.weight": (d,), "model.early_exit_gate.weight": (1, d)}
    layer = {f"self_attn.{it}_proj": (heads, d) for it in "qkv"} | {"self_attn.o_proj": (d, heads)}
    layer |= {"mlp.gate_proj": (inner, d), "mlp.up_proj": (inner, d), "mlp.down_proj": (d, inner)}
    layer |= {f"{it}_layernorm{end}": (d,) for it in ("input", "post_attention") for end in ("", "_2")}
    for index in range(c.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes | {"model.early_exit_gate.bias": (1,)}


def _huginn_blocks(c, stage):
    count = getattr(c, f"n_layers_in_{stage}".replace("core", "recurrent"))
    return [f"transformer.{stage}.{index}" for index in range(count)]


def _huginn_shapes(c):
    d, inner, width = c.n_embd, c.intermediate_size, c.n_embd // c.n_heads
    shapes = {"transformer.wte.weight": (c.vocab_size, d), "transformer.adapter.weight": (d, 2 * d)}
    shapes |= {"transformer.ln_f.weight": (d,), "freqs_cis": (1, 8, 1, width // 2, 2)}
    block = {"attn.Wqkv": (3 * d, d), "attn.proj": (d, d), "mlp.fc": (2 * inner, d), "mlp.proj": (d, inner)}
    block |= {f"norm_{index}": (d,) for index in (1, 2, 3, 4)}
    for at in (it for stage in ("prelude", "core_block", "coda") for it in _huginn_blocks(c, stage)):
        shapes |= {f"{at}.{name}.weight": shape for name, shape in block.items()}
        shapes[f"{at}.attn.qk_bias"] = (2, 1, c.n_heads, width)
    return shapes


def save_looped(name, folder, device="cpu", dtype=torch.float32, **changes):
    """Every weight is away from its default. Huginn's state settles as it loops, but recalls its start."""
    config, generator = {**CONFIGS[name], **changes}, torch.Generator(device).manual_seed(0)
    tensors = {}
    for key, shape in (_ouro_shapes if name == "ouro" else _huginn_shapes)(SimpleNamespace(**config)).items():
        tensor = torch.randn(shape, generator=generator, device=device)
        if len(shape) == 1 and key.endswith("weight"):
            tensor = (1 + 0.2 * tensor) * (0.3 if key.endswith("layernorm_2.weight") else 1)
        elif len(shape) == 2:
            tensor *= 1.5 * shape[1] ** -0.5 * (0.5 if ".core_block" in key and "proj" in key else 1)
        tensors[key] = tensor.to(dtype)
    if name == "ouro":
        tensors["model.early_exit_gate.bias"].fill_(-0.3)
    else:
        tensors["transformer.adapter.weight"][:, : config["n_embd"]] *= 0.5
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Oracle:
    def __init__(self, folder, device="cpu", dtype=torch.float32, *, shared=False):
        self.config = c = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
        self.weights = {it: t.to(device, dtype) for it, t in load_file(folder / "model.safetensors").items()}
        self.ouro, self.shared, self.device = c.model_type == "ouro", shared, device
        self.loops = c.total_ut_steps if self.ouro else c.mean_recurrence
        self.heads = c.num_attention_heads if self.ouro else c.n_heads

    def generate(self, prompt, new_tokens, *, exit_threshold=None, min_loops=1, max_loops=None, seed=0):
        """Greedy tokens, and the depth that led to each."""
        most, tokens, depths = max_loops or self.loops, list(prompt), []
        for _ in range(new_tokens):
            exits = [most] * (len(prompt) - 1) + depths + [most]
            states = self.states(tokens, exits, len(prompt), seed)
            if depths and exit_threshold is not None:
                exits[-1] = self.exit([it[-1] for it in states], exit_threshold, min_loops)
            depths.append(exits[-1])
            tokens.append(int(self.logits_from(states, exits)[-1].argmax()))
        return tokens[len(prompt) :], depths

    def logits(self, prompt, tokens, depths, seed=0):
        """Of each of the tokens, given the depths that led to them."""
        exits = [depths[0]] * (len(prompt) - 1) + depths
        states = self.states([*prompt, *tokens[:-1]], exits, len(prompt), seed)
        return self.logits_from(states, exits)[len(prompt) - 1 :].float()

    def exit(self, states, threshold, least):
        survival, w = 1.0, self.weights
        for loop in range(1, len(states)):
            if self.ouro:
                logit = w["model.early_exit_gate.weight"][0] @ states[loop] + w["model.early_exit_gate.bias"]
                survival *= 1 - logit.sigmoid().item()
                settled = threshold < 1 and 1 - survival >= threshold
            else:
                settled = (states[loop] - states[loop - 1]).norm() / states[loop].norm() < threshold
            if settled and loop >= least:
                return loop
        return len(states) - 1

    def states(self, tokens, exits, prompt_length, seed):
        """Every token's state before the first loop and after each."""
        if not self.shared:
            return self._looped(tokens, exits, seed, {}, 0)
        # With one plane, the prompt goes loop by loop. Each later token sees what the others left there.
        planes = {}
        parts = [self._looped(tokens[:prompt_length], exits[:prompt_length], seed, planes, 0)]
        for end in range(prompt_length + 1, len(tokens) + 1):
            parts.append([it[-1:] for it in self._looped(tokens[:end], exits[:end], seed, planes, end - 1)])
        return [torch.cat(it) for it in zip(*parts, strict=True)]

    def logits_from(self, states, exits):
        x = torch.stack([states[loop][index] for index, loop in enumerate(exits)])
        if self.ouro:
            return self._times(x, "lm_head")
        x = self._norm(x, "transformer.ln_f")
        for at in _huginn_blocks(self.config, "coda"):
            x = self._huginn_block(x, at)
        return self._times(self._norm(x, "transformer.ln_f"), "transformer.wte")

    def _looped(self, tokens, exits, seed, planes, settled):
        """Keys and values stay as they were for the first `settled` tokens, and for those that exited."""
        c, ids = self.config, torch.tensor(tokens, device=self.device)
        positions, exits = torch.arange(len(ids), device=self.device), torch.tensor(exits, device=self.device)
        if self.ouro:
            x = self.weights["model.embed_tokens.weight"][ids]
        else:
            given = self.weights["transformer.wte.weight"][ids] * math.sqrt(c.n_embd)
            for at in _huginn_blocks(c, "prelude"):
                given = self._huginn_block(given, at)
            noise = random_start(torch.full_like(ids, seed), positions, c.n_embd)
            x = (math.sqrt(c.n_embd) * math.sqrt(2 / (5 * c.n_embd)) * noise).to(given.dtype)
        states = [x]
        for loop in range(1, int(exits.max()) + 1):

            def last_exited(at, new, stays=(exits < loop) | (positions < settled)):
                if at in planes:
                    old = torch.cat([planes[at], new[len(planes[at]) :]])
                    new = torch.where(stays[:, None, None, None], old, new)
                planes[at] = new
                return new

            if self.ouro:
                for index in range(c.num_hidden_layers):
                    x = self._ouro_layer(x, f"model.layers.{index}", last_exited)
                x = self._norm(x, "model.norm")
            else:
                x = self._times(torch.cat([x, given], 1), "transformer.adapter")
                for at in _huginn_blocks(c, "core_block"):
                    x = self._huginn_block(x, at, last_exited)
            states.append(x)
        return states

    def _ouro_layer(self, x, at, remember):
        y = self._norm(x, f"{at}.input_layernorm")
        q, k, v = (self._times(y, f"{at}.self_attn.{it}_proj").unflatten(1, (self.heads, -1)) for it in "qkv")
        y = self._times(self._attend(q, k, v, at, remember), f"{at}.self_attn.o_proj")
        x = x + self._norm(y, f"{at}.input_layernorm_2")
        y = self._norm(x, f"{at}.post_attention_layernorm")
        y = silu(self._times(y, f"{at}.mlp.gate_proj")) * self._times(y, f"{at}.mlp.up_proj")
        return x + self._norm(self._times(y, f"{at}.mlp.down_proj"), f"{at}.post_attention_layernorm_2")

    def _huginn_block(self, x, at, remember=lambda at, new: new):
        qkv = self._times(self._norm(x, f"{at}.norm_1"), f"{at}.attn.Wqkv")
        (q, k, v), bias = qkv.unflatten(1, (3, self.heads, -1)).unbind(1), self.weights[f"{at}.attn.qk_bias"]
        y = self._attend(q + bias[0], k + bias[1], v, at, remember)
        x = self._norm(x + self._times(y, f"{at}.attn.proj"), f"{at}.norm_2")
        gate, up = self._times(self._norm(x, f"{at}.norm_3"), f"{at}.mlp.fc").chunk(2, 1)
        return self._norm(x + self._times(silu(gate) * up, f"{at}.mlp.proj"), f"{at}.norm_4")

    def _attend(self, q, k, v, at, remember):
        k, v = remember(at, torch.stack([self._turn(k), v], 1)).unbind(1)
        scores = torch.einsum("qhc,khc->hqk", self._turn(q), k).float() * q.shape[2] ** -0.5
        future = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).triu(1)
        shares = scores.masked_fill(future, -math.inf).softmax(2).to(v.dtype)
        return torch.einsum("hqk,khc->qhc", shares, v).flatten(1)

    def _turn(self, x):
        width, base = x.shape[2], self.config.rope_theta if self.ouro else self.config.rope_base
        rates = base ** (-torch.arange(0, width, 2, device=x.device) / width)
        angles = (torch.arange(len(x), device=x.device)[:, None] * rates)[:, None]
        u, v = x.float().chunk(2, 2) if self.ouro else (x[..., 0::2].float(), x[..., 1::2].float())
        turned = u * angles.cos() - v * angles.sin(), v * angles.cos() + u * angles.sin()
        return (torch.cat(turned, 2) if self.ouro else torch.stack(turned, 3).flatten(2)).to(x.dtype)

    def _norm(self, x, name):
        eps = self.config.rms_norm_eps if self.ouro else self.config.norm_eps
        unit = x.float() / (x.float().square().mean(1, keepdim=True) + eps).sqrt()
        return self.weights[f"{name}.weight"] * unit.to(x.dtype)

    def _times(self, x, name):
        return x @ self.weights[f"{name}.weight"].T
