"""Arguments and results are rebuilt for a capture and for each replay. They must lose nothing on the way."""

import collections
import dataclasses
import logging

import numpy as np
import pytest
import torch
from support.graphs import assert_same, blamed, replays, settle

from graphsafe import graphed

CALLS = 5
pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


class Pair(collections.namedtuple("Pair", "first")):
    pass


@dataclasses.dataclass
class Listed(list):
    first: torch.Tensor


@dataclasses.dataclass
class Keyed(dict):
    first: torch.Tensor


@dataclasses.dataclass
class Slotted:
    __slots__ = ("first", "scale")
    first: torch.Tensor


class Shielded:
    def __init__(self, first):
        vars(self)["first"] = first

    @property
    def first(self):
        return vars(self)["first"]


def model_output(x):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    return outputs.BaseModelOutput(last_hidden_state=x, hidden_states=[x])


HOLDERS = {
    "ordered dict": (lambda x: collections.OrderedDict(first=x), lambda it: it["first"]),
    "named tuple": (Pair, lambda it: it.first),
    "list": (Listed, lambda it: it.first),
    "dict": (Keyed, lambda it: it.first),
    "slots": (Slotted, lambda it: it.first),
    "model output": (model_output, lambda it: it[0] + it.hidden_states[0]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_an_argument_keeps_its_attributes(device, name):
    make, read = HOLDERS[name]

    def function(holder):
        return read(holder) * holder.scale

    step = graphed(function)
    for scale in (2.0, 3.0):
        holder = make(torch.rand(4, device=device))
        holder.scale = scale
        settle(step, function, holder)


@pytest.mark.parametrize("name", [*HOLDERS, "property"])
def test_a_result_keeps_its_attributes(device, name):
    make, read = HOLDERS.get(name, (Shielded, lambda it: it.first))

    def function(x):
        holder = make(x + 1)
        holder.scale = x * 2
        return holder

    step = graphed(function)
    for _ in range(CALLS):
        x = torch.rand(4, device=device)
        found, expected = step(x), function(x)
        assert type(found) is type(expected)
        assert_same((read(found), found.scale), (read(expected), expected.scale))
    assert replays(step) >= CALLS - 2, step.explain()


def test_a_dataclass_keeps_its_items(device):
    def function(given):
        made = Keyed(given.first * len(given))
        made["last"] = given[-1]
        return made

    step, given = graphed(function), Listed(torch.rand(4, device=device))
    for item in range(2):
        given.append(item)
        for _ in range(3):
            found = step(given)
            assert dict(found) == {"last": item}
            assert_same(found.first, function(given).first)
    assert replays(step) == 4


def test_a_dataclass_with_state_in_c_is_not_rebuilt(device):
    @dataclasses.dataclass
    class Members(set):
        first: torch.Tensor

    def function(x):
        made = Members(x + 1)
        made.add(3)
        return made

    step = graphed(function)
    assert all(3 in step(torch.ones(4, device=device)) for _ in range(CALLS))
    assert blamed(step)[0] == "H12"


def test_text_that_gains_an_attribute_is_no_constant(device):
    class Tag(str):
        pass

    def function(x, given):
        return x * getattr(tag, "scale", 1) + getattr(given, "scale", 1)

    tag, given, step, x = Tag("a"), Tag("b"), graphed(function), torch.rand(4, device=device)
    for changed in (Tag(), tag, given):
        changed.scale = 5
        settle(step, function, x, given)
        settle(step, function, x, given)


def test_a_numpy_record_is_no_constant(device):
    table = np.ones(2, [("scale", "f4")])
    row = table[0]

    def function(x):
        return x * float(row["scale"])

    step = graphed(function)
    for scale in (2, 3):
        table["scale"] = scale
        settle(step, function, torch.rand(4, device=device))


def test_a_logger_comes_back_as_itself(device):
    step = graphed(lambda x: (x + 1, logging.getLogger("returned")))
    assert all(step(torch.ones(4, device=device))[1] is logging.getLogger("returned") for _ in range(CALLS))
    assert replays(step)


def test_a_new_tensor_keeps_its_gradient(device):
    def function(x):
        y = x + 1
        y.grad = x * 2
        return y

    step, x = graphed(function), torch.rand(4, device=device)
    for _ in range(CALLS):
        assert_same(step(x).grad, x * 2)


RESULTS = {
    "leaf": lambda x, weight: (x + 1).requires_grad_(),
    "factory": lambda x, weight: torch.zeros(4, device=x.device, requires_grad=True),
    "view of a weight": lambda x, weight: weight[x.ndim :],
    "view of an argument": lambda x, weight: x[1:],
    "inference": torch.inference_mode()(lambda x, weight: x + 1),
    "ordinary": torch.inference_mode(False)(lambda x, weight: x.new_ones(4)),
}


@pytest.mark.parametrize("borrow", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_is_the_same_kind_of_tensor(device, name, alone, mode, borrow):
    weight, x = torch.nn.Parameter(torch.rand(4, device=device)), torch.rand(4, device=device)

    def function(x):
        other, result = x * 2, RESULTS[name](x, weight)
        return [result] if alone else [other, result]

    def described(results):
        return [(it.tolist(), it.requires_grad, it.is_inference()) for it in results]

    step = graphed(function, borrow=borrow)
    with mode():
        for _ in range(CALLS):
            assert described(step(x)) == described(function(x))
    assert replays(step) == CALLS - 1, step.explain()


@pytest.mark.parametrize("static", [(), "given"])
def test_a_replay_advances_the_versions_that_the_eager_call_does(device, static):
    written, hidden, read, given = tensors = [torch.ones(4, device=device) for _ in range(4)]

    def function(given):
        written[1:].add_(read[1:])
        hidden.data.add_(1)
        given.mul_(2)

    def moved(run):
        before = [it._version for it in tensors]
        run(given)
        return [it._version > version for it, version in zip(tensors, before, strict=True)]

    step = graphed(function, static=static)
    for _ in range(2 * CALLS):
        assert moved(step) == moved(function) == [True, False, False, True]
    assert replays(step) == 2 * CALLS - 1, step.explain()
