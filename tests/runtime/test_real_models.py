"""Unmodified models and common habits."""

import functools
import shutil

import pytest
import torch
import transformers
from support.graphs import assert_same, blamed, replays, settle

from graphsafe import graphed

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
GAIN = 2


def text(device, **more):
    mask = torch.arange(7, device=device) < torch.randint(3, 8, (2, 1), device=device)
    return {"input_ids": torch.randint(3, 50, (2, 7), device=device), "attention_mask": mask.long(), **more}


def image(device):
    return {"pixel_values": torch.randn(2, 3, 32, 32, device=device)}


def build(kind, **settings):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))


MODELS = {
    "bert": (lambda: build("bert", vocab_size=50, **SIZES), text),
    "bert with hidden states": (
        lambda: build("bert", vocab_size=50, **SIZES),
        functools.partial(text, output_hidden_states=True),
    ),
    "gpt2": (lambda: build("gpt2", vocab_size=50, n_embd=32, n_head=2, n_layer=2, pad_token_id=0), text),
    "gpt2 without a mask": (
        lambda: build("gpt2", vocab_size=50, n_embd=32, n_head=2, n_layer=2, pad_token_id=0),
        functools.partial(text, attention_mask=None),
    ),
    "llama with a new cache": (lambda: build("llama", vocab_size=50, **SIZES), text),
    "mistral": (
        lambda: build("mistral", vocab_size=50, num_key_value_heads=1, sliding_window=4, **SIZES),
        text,
    ),
    "t5": (
        lambda: build("t5", vocab_size=50, d_model=32, d_kv=16, d_ff=64, num_heads=2, num_layers=2),
        lambda device: text(device, decoder_input_ids=torch.randint(50, (2, 3), device=device)),
    ),
    "vit": (lambda: build("vit", image_size=32, patch_size=8, **SIZES), image),
    "resnet": (lambda: build("resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]), image),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_transformers_models_replay(device, name, mode):
    make, inputs = MODELS[name]
    model = make().to(device).eval()
    step = graphed(model, strict=True, verify=True)
    for _ in range(5):
        given = inputs(device)
        with mode():
            found, expected = step(**given), model(**given)
        assert (type(found), list(found)) == (type(expected), list(expected))
        torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-4)
    assert replays(step) >= 3


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_static_cache_replays_and_its_sliding_layers_fall_back_by_name(device, kind):
    model = build(
        kind,
        vocab_size=50,
        num_key_value_heads=1,
        **SIZES,
        **({"sliding_window": 4} if kind == "mistral" else {}),
    )
    step, caches = (
        graphed(model.to(device).eval()),
        [transformers.StaticCache(model.config, 16) for _ in range(2)],
    )
    for length in (3, 1, 1, 1, 1, 1):
        ids = torch.randint(50, (1, length), device=device)
        found, expected = (
            run(ids, past_key_values=cache)[0] for run, cache in zip((step, model), caches, strict=True)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    if kind == "llama":
        assert (replays(step), step.stats().fallbacks) == (4, ())
    else:
        assert "cumulative_length" in step.explain()


def test_torchs_transformer_and_recurrent_layers_replay(device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    for model in (torch.nn.TransformerEncoder(layer, 2), torch.nn.LSTM(8, 4), torch.nn.GRU(8, 4)):
        model = model.to(device).eval()
        settle(graphed(model, strict=True), model, torch.randn(2, 3, 8, device=device))


def test_distributions_replay_without_validation(device):
    def sample(logits, validate):
        noise = torch.distributions.Normal(logits, 1.0, validate_args=validate).rsample()
        return torch.distributions.Categorical(logits=noise, validate_args=validate).sample()

    def draws(function, validate):
        torch.manual_seed(0)
        return [function(torch.zeros(50, 4, device=device), validate) for _ in range(4)]

    for validate in (False, True):
        step = graphed(sample)
        assert_same(draws(step, validate), draws(sample, validate))
        assert replays(step) == (0 if validate else 3)
    assert "validate_args=False" in step.explain()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_the_old_weight_norm_falls_back_and_the_new_one_replays(device):
    old = torch.nn.utils.weight_norm(torch.nn.Conv1d(2, 2, 3).to(device))
    new = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(2, 2, 3).to(device))
    step, x = graphed(old), torch.randn(1, 2, 5, device=device)
    for _ in range(4):
        old.weight_g.mul_(2)
        assert_same((step(x), old.weight + 0), (old(x), old.weight))
    assert (blamed(step)[0], "`self.weight`" in step.explain()) == ("H12", True)
    settle(graphed(new, strict=True), new, x)


def test_work_that_only_the_first_call_does_is_no_obstacle(device, tmp_path, monkeypatch):
    (tmp_path / f"late_{device}.py").write_text(
        "import random, torch\nprint(random.random())\nSHIFT = len(torch.ones(3))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    table = functools.cache(lambda size: torch.arange(size, device=device).sin())

    def function(x):
        return x * table(len(x)) + __import__(f"late_{device}").SHIFT

    step = graphed(function, strict=True)
    for _ in range(5):
        x = torch.randn(4, device=device)
        assert_same(step(x), function(x))
    assert replays(step) == 3


def scaled(x):
    return x * GAIN


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.total = torch.nn.Linear(8, 8), torch.nn.Buffer(torch.zeros(8))

    def forward(self, x):
        y = scaled(self.linear(x)).sigmoid() * x
        self.total.add_(y.sum(0))
        return y + self.total


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_module_replays_and_stays_compiled(device, backend, monkeypatch):
    if backend == "inductor" and device == "cpu":
        if not shutil.which("g++"):
            pytest.skip("Inductor needs a C++ compiler")
        # Probing for vector instructions and precompiling headers take far longer than these few kernels.
        monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
        monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    torch.compiler.reset()
    ours, theirs, compiles = Gated().to(device), Gated().to(device), []
    theirs.load_state_dict(ours.state_dict())
    for model in (ours, theirs):
        model.register_forward_hook(lambda module, args, out: (out, torch.compiler.is_compiling()))

    def counting(graph, inputs):
        compiles.append(1)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled = torch.compile(ours, backend=counting)
    step = graphed(compiled, strict=True)
    for run, gain in [(step, 2)] * 4 + [(compiled, 2)] + [(step, 3)] * 4 + [(step, 2)]:
        monkeypatch.setitem(globals(), "GAIN", gain)
        x = torch.randn(3, 8, device=device)
        found, was_compiled = run(x)
        torch.testing.assert_close((found, ours.total), (theirs(x)[0], theirs.total))
        assert was_compiled
    assert (replays(step) >= 5, len(compiles)) == (True, 2)
