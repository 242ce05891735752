"""Python state that changes between calls. Each case also runs frozen, which shows the stale answer."""

import functools
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from support.graphs import assert_same, replays, settle

from graphsafe import graphed

SCALE = 2


def scaled(x):
    return x * SCALE


class Slotted:
    __slots__ = ("gain",)


class Cache:
    def __init__(self, tensor, gain=1):
        self.tensor, self.gain = tensor, gain


SHARED = Cache(None)


@pytest.fixture(autouse=True)
def imported_setting(monkeypatch):
    monkeypatch.setattr("support.BIAS", 0, raising=False)


class Net(torch.nn.Module):
    offset = 1

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.config = types.SimpleNamespace(flags={"negate": False}, table=np.ones(2), powers=[1])
        self.slotted = Slotted()
        self.slotted.gain = 1
        self.module, self.event = types.ModuleType("settings"), threading.Event()
        self.module.bias = 0
        self.proxy, self.weak = types.MappingProxyType({"bias": [0]}), weakref.ref(SHARED)
        self.finish = functools.partial(torch.mul, other=1)

    def forward(self, x):
        x = scaled(self.blocks(x)) * self.slotted.gain + self.offset + float(self.config.table[0])
        import support

        x = (
            x
            + self.module.bias
            + self.event.is_set()
            + self.proxy["bias"][0]
            + self.weak().gain
            + support.BIAS
        )
        x = self.finish(x * sum(self.config.powers))
        return -x if self.config.flags.get("negate") else x


def replace_data(net, patch):
    net.blocks[0].weight.data = net.blocks[0].weight.data * 2


def transpose_in_place(net, patch):
    net.blocks[0].weight.data = net.blocks[0].weight.data.T


def reload_by_assignment(net, patch):
    net.load_state_dict({name: value + 1 for name, value in net.state_dict().items()}, assign=True)


CHANGES = {
    "weight rebound": lambda net, _: setattr(
        net.blocks[0], "bias", torch.nn.Parameter(net.blocks[0].bias + 1)
    ),
    "data replaced": replace_data,
    "same address, other strides": transpose_in_place,
    "reloaded": reload_by_assignment,
    "submodule replaced": lambda net, _: net.blocks.__setitem__(1, torch.nn.Tanh()),
    "submodule in training mode": lambda net, _: net.blocks[1].train(),
    "hook added": lambda net, _: net.blocks[0].register_forward_hook(lambda module, args, out: out + 1),
    "nested flag": lambda net, _: net.config.flags.update(negate=True),
    "list grown": lambda net, _: net.config.powers.append(2),
    "array written": lambda net, _: net.config.table.fill(5),
    "slot": lambda net, _: setattr(net.slotted, "gain", 3),
    "partial": lambda net, _: net.finish.keywords.update(other=4),
    "module held as an attribute": lambda net, _: setattr(net.module, "bias", 2),
    "module imported inside": lambda _, patch: patch.setattr("support.BIAS", 2),
    "event": lambda net, _: net.event.set(),
    "behind a proxy": lambda net, _: net.proxy["bias"].insert(0, 2),
    "behind a weak reference": lambda _, patch: patch.setattr(SHARED, "gain", 2),
    "global hook": lambda _, patch: patch.setitem(
        torch.nn.modules.module._global_forward_hooks, -1, lambda module, args, out: out + 1
    ),
    "library class": lambda _, patch: patch.setattr(torch.nn.Linear, "forward", lambda self, x: x),
    "class attribute": lambda _, patch: patch.setattr(Net, "offset", 9),
    "global of a called function": lambda _, patch: patch.setitem(globals(), "SCALE", 5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_selects_another_graph(device, change, monkeypatch):
    net, x = Net().to(device).eval(), torch.randn(3, 4, device=device)
    guarded, frozen = graphed(net, strict=True), graphed(net, frozen=True)
    settle(guarded, net, x)
    settle(frozen, net, x)
    stale = net(x)
    CHANGES[change](net, monkeypatch)
    assert_same(frozen(x), stale)
    assert not torch.equal(net(x), stale)
    settle(guarded, net, x)
    frozen.clear()
    settle(frozen, net, x)


def test_the_old_graph_serves_when_a_value_changes_back(device):
    scale = 2.0
    step, x = graphed(lambda x: x * scale), torch.ones(2, device=device)
    for text in ("2", "2", "3", "3", "2", "3"):
        scale = float(text)  # Equal to an earlier value, but never the same object.
        assert step(x)[0] == scale
    assert (step.stats().captures, replays(step)) == (2, 4)


def test_weights_written_in_place_need_no_new_graph(device):
    net, x = Net().to(device).eval(), torch.randn(3, 4, device=device)
    step = graphed(net)
    settle(step, net, x)
    net.load_state_dict(Net().state_dict())
    settle(step, net, x)
    assert step.stats().captures == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_objects_are_guarded_by_value_and_their_tensors_by_storage(device, frozen):
    def function(x, cache):
        cache.tensor.add_(x * cache.gain)
        return cache

    step, x = graphed(function, frozen=frozen), torch.ones(2, device=device)
    first, second = torch.zeros(2, device=device), torch.zeros(2, device=device)
    for tensor, gain in [(first, 1)] * 3 + [(first, 10)] * 3 + [(second, 1)] * 3:
        cache = Cache(tensor, gain)
        assert step(x, cache) is cache
    assert (first[0], second[0], replays(step)) == (33, 3, 6)


def test_a_storage_that_moves_is_noticed(device):
    scratch = torch.ones(4, device=device)
    window = scratch[:4]
    step, x = graphed(lambda x: x + window), torch.zeros(4, device=device)
    settle(step, step.__wrapped__, x)
    scratch.resize_(1 << 20).fill_(7)
    settle(step, step.__wrapped__, x)


def test_set_up_that_happens_once_does_not_prevent_graphs(device):
    tables = {}

    @graphed(strict=True)
    def step(x):
        if len(x) not in tables:
            tables[len(x)] = torch.arange(len(x), device=x.device)
        return x + tables[len(x)]

    for _ in range(5):
        assert step(torch.ones(3, device=device)).tolist() == [1, 2, 3]
    assert replays(step) == 3


def test_undeclared_writes_to_running_statistics_reach_the_caller(device):
    def function(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    step = graphed(function)
    ours, theirs = ([torch.zeros(4, device=device), torch.ones(4, device=device)] for _ in range(2))
    for _ in range(4):
        x = torch.randn(8, 4, device=device)
        assert_same((step(x, *ours), ours), (function(x, *theirs), theirs))
    assert replays(step) == 3


def test_what_an_operator_caches_about_itself_is_not_a_side_effect(device):
    library = torch.library.Library(f"first_use_{device}", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
    twice = getattr(torch.ops, library.ns).twice.default
    step = graphed(lambda x: twice(x))
    assert [step(torch.ones(1, device=device)).item() for _ in range(2)] == [2, 2]
    assert replays(step) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_weight_that_torchscript_holds_is_guarded(device):
    x = torch.ones(1, 2, device=device)
    model = torch.jit.trace(torch.nn.Linear(2, 2).to(device), x)
    step = graphed(model)
    settle(step, model, x)
    model.weight = torch.nn.Parameter(torch.zeros(2, 2, device=device))
    settle(step, model, x)
