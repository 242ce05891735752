"""What no graph can hold runs eagerly, with a record that names the line."""

import operator
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
import torch
from support.graphs import Hidden, assert_same, bare_graph, blamed, replays

from graphsafe import HazardError, graphed

BLOCKED = {
    "item": ("H1", lambda x: x * x.sum().item()),
    "branch": ("H1", lambda x: x + 1 if x[0] > 0 else x - 1),
    "tolist": ("H1", lambda x: x * x.tolist()[0]),
    "numpy": ("H1", lambda x: x * float(x.cpu().numpy()[0])),
    "repr": ("H1", lambda x: x * len(repr(x))),
    "mask": ("H1", lambda x: x[x > 0].sum()),
    "nonzero": ("H1", lambda x: torch.where(x > 0)[0]),
    "one_hot": ("H1", lambda x: torch.nn.functional.one_hot(x.argmax())),
    "elements": ("H1", lambda x: torch.tensor([x[0], x[1]], device=x.device)),
    "integers": ("H1", lambda x: torch.tensor([x.argmax(), 1], device=x.device)),
    "list of tensors": ("H1", lambda x: x.new_tensor([x[:1], x[1:2]])),
    "offset": ("H8", lambda x: x + x[1:].storage_offset()),
    "base": ("H8", lambda x: x + (x._base is None)),
    "callback": ("H1", lambda x: x * sum(*map(torch.Tensor.tolist, [x]))),
    "method by name": ("H1", lambda x: x * operator.methodcaller("tolist")(x)[0]),
    "generator": ("H25", lambda x: x + torch.rand(5, generator=torch.Generator()).to(x)),
    "grad": ("H26", lambda x: x + (1 if x.grad is None else x.grad)),
    "sparse": ("H8", lambda x: x.to_sparse().to_dense()),
    "reseed": ("H25", lambda x: torch.manual_seed(1) and x + torch.randn_like(x)),
    "indices": ("H1", lambda x: torch.tensor_split(x, x.argmax().cpu()[None])[0]),
    "thread": ("H4", lambda x: ThreadPoolExecutor(1).submit(torch.sin, x).result() + 1),
    "storage": ("H8", lambda x: x.as_strided((2,), (1,), 1) + 1),
    "clock": ("H9", lambda x: x * min(datetime.now().year, 2)),
    "entropy": ("H25", lambda x: x * len(uuid.uuid4().hex)),
    "python draw": ("H25", lambda x: x * random.Random(1).random()),
}


@pytest.mark.parametrize("name", BLOCKED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_blockers_fall_back_and_name_the_line(device, name, mode):
    hazard, function = BLOCKED[name]
    step = graphed(function)
    for _ in range(4):
        x = torch.randn(5, device=device)
        with mode():
            assert_same(step(x), function(x))
    assert (step.stats().captures, step.stats().eager_calls) == (0, 4)
    assert blamed(step)[0] == hazard
    assert blamed(step)[1].startswith(f'"{name}"')
    assert f"test_fallbacks.py:{function.__code__.co_firstlineno}" in step.explain()
    strict = graphed(function, strict=True)
    for _ in range(2):
        with pytest.raises(HazardError, match=hazard):
            strict(x)


class Streaming(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = 0

    def forward(self, x):
        self.offset += len(x)
        return x + self.offset


def test_a_side_effect_is_never_dropped(device):
    model = Streaming()
    step, x = graphed(model), torch.zeros(2, device=device)
    assert [step(x)[0].item() for _ in range(40)] == list(range(2, 82, 2))
    assert (model.offset, replays(step)) == (80, 0)
    assert [(it.hazard, "`self.offset`" in it.reason) for it in step.stats().fallbacks] == [("H12", True)]


@pytest.mark.gpu
def test_a_bare_graph_drops_it():
    model, x = Streaming(), torch.zeros(2, device="cuda")
    bare = bare_graph(model, x)
    assert bare(x)[0].item() == bare(x)[0].item()


def test_changes_to_arguments_and_printing_are_side_effects(device, capsys):
    def append(x, results):
        results.append(x + 1)

    appending, printing = graphed(append), graphed(lambda x: print("ran") or x + 1)
    for _ in range(4):
        results = []
        appending(torch.zeros(1, device=device), results)
        printing(results[0])
    assert capsys.readouterr().out == "ran\n" * 4
    assert blamed(appending)[0] == blamed(printing)[0] == "H12"


def test_a_value_that_never_repeats_is_named(device):
    model = torch.nn.LeakyReLU()
    step, x = graphed(model), -torch.ones(1, device=device)
    for slope in range(20):
        model.negative_slope = slope
        assert step(x).item() == -slope
    assert "`self.negative_slope` is different" in step.explain()
    for _ in range(20):
        step(x)
    assert replays(step) > 0


def test_gradients_fall_back_and_are_right(device):
    model, x = torch.nn.Linear(2, 1).to(device), torch.ones(1, 2, device=device)
    step = graphed(model)
    with torch.enable_grad():
        for _ in range(3):
            step(x).sum().backward()
    assert model.weight.grad.tolist() == [[3, 3]]
    assert (blamed(step)[0], replays(step)) == ("H26", 0)


def test_raw_pointers_cannot_go_on_the_tape():
    import ctypes

    @graphed
    def step(x):
        out = torch.empty_like(x)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return out

    assert [step(torch.full((1,), value)).item() for value in range(4)] == [0, 1, 2, 3]
    assert blamed(step)[0] == "H8"


def test_code_that_asks_about_capture_always_hears_yes(device):
    step = graphed(lambda x: x + 1 if torch.cuda.is_current_stream_capturing() else x + x.sum().item())
    assert [step(torch.ones(1, device=device)).item() for _ in range(3)] == [2, 2, 2]
    assert replays(step) == 2
    assert device == "cpu" or not torch.cuda.is_current_stream_capturing()


def test_the_environment_overrides_every_call_site(monkeypatch):
    step, x = graphed(torch.neg), torch.ones(1)
    monkeypatch.setenv("GRAPHSAFE", "off")
    assert [step(x).item() for _ in range(3)] == [-1] * 3
    assert (step.stats().eager_calls, replays(step)) == (3, 0)
    monkeypatch.setenv("GRAPHSAFE", "strict")
    with pytest.raises(HazardError):
        graphed(torch.Tensor.item)(x)
    monkeypatch.setenv("GRAPHSAFE", "of")
    with pytest.raises(ValueError, match="GRAPHSAFE"):
        step(x)


def test_an_inner_key_is_not_ignored(device):
    hidden = Hidden()

    def scale(x):
        return hidden.value

    inner, x = graphed(lambda x: x * scale(x), key=scale), torch.ones(1, device=device)
    unkeyed, keyed = graphed(lambda x: inner(x) + 1), graphed(lambda x: inner(x) + 1, key=scale)
    for value in (1, 1, 1, 5, 5):
        hidden.value = value
        assert unkeyed(x) == keyed(x) == value + 1
    assert (blamed(unkeyed)[0], replays(keyed)) == ("H10", 3)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_mask_that_torch_inspects_in_c_is_a_host_read(device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1).to(device).eval(), torch.randn(1, 3, 8, device=device)
    step = graphed(model)
    for padded in (0, 0, 0, 2):
        mask = torch.arange(3, device=device)[None] == padded
        assert_same(step(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask))
    assert blamed(step)[0] == "H1"


@pytest.mark.parametrize("use", [torch.add, lambda x, fed: fed, lambda x, fed: fed[:1]])
def test_a_tensor_from_beyond_the_guards_that_changes_is_noticed(device, use):
    feed = Hidden()
    step = graphed(lambda x: use(x, feed.value))
    for value in range(5):
        feed.value = torch.full((1,), value, device=device)
        assert step(torch.zeros(1, device=device)).item() == value
    assert blamed(step)[0] == "H13"


def test_gradients_that_are_new_in_every_call_are_explained(device):
    weight, kept = torch.ones(2, device=device, requires_grad=True), []
    step = graphed(torch.optim.SGD([weight], 0.5).step)
    for _ in range(6):
        kept.append(weight.grad)  # Or the allocator might give the next one the same memory.
        weight.grad = torch.ones_like(weight)
        step()
    assert (weight.tolist(), "zero_grad(set_to_none=False)" in step.explain(rerun=False)) == ([-2, -2], True)
