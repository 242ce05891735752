"""A replay runs sections, and on the host its operators too, without the Python that stood round them."""

import contextlib
import contextvars
import itertools
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from support.graphs import assert_same, blamed, replays, settle
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphsafe import eager, graphed

CALLS = 6
_NUMBERS = itertools.count()


def operator_of(body):
    name = f"bodies::op{next(_NUMBERS)}"
    return torch.library.custom_op(name, body, mutates_args=(), schema="(Tensor x) -> Tensor")


def outcome(function, *args):
    try:
        return function(*args).tolist()
    except (IndexError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize("holder", [types.SimpleNamespace, threading.local, contextvars.ContextVar])
def test_an_operator_sees_the_state_that_is_set_round_it(device, holder):
    if holder is contextvars.ContextVar:
        variable = holder("scale")
        read, write = variable.get, variable.set
    else:
        context = holder()
        read, write = lambda: context.scale, lambda it: setattr(context, "scale", it)
    write(1)
    scaled = operator_of(lambda x: x * read())

    def function(x):
        write(5)
        y = scaled(x)
        write(1)
        return y + 1

    step = graphed(function)
    for _ in range(CALLS):
        x = torch.rand(4, device=device)
        assert_same(step(x), function(x))
    if not x.is_cuda:
        assert blamed(step)[0] == "H12"
    elif holder is not contextvars.ContextVar:
        assert replays(step) == CALLS - 1, step.explain()


def test_state_that_is_put_back_before_an_operator_does_not_stop_replays(device):
    context, doubled = types.SimpleNamespace(scale=1), operator_of(lambda x: x * 2)

    def function(x):
        context.scale = 5
        x = x * context.scale
        context.scale = 1
        return doubled(x)

    settle(graphed(function), function, torch.rand(4, device=device))


@pytest.mark.parametrize("values", [(0, 0, 0, 9, 0), (9, 9, 9, 0, 9)])
def test_an_operators_error_reaches_its_handler(values):
    def body(x):
        if x[0] > 5:
            raise ValueError
        return x + 1

    checked = operator_of(body)

    def function(x):
        try:
            return checked(x)
        except ValueError:
            return x * 0

    step = graphed(function)
    for value in values:
        x = torch.full((4,), value)
        assert outcome(step, x) == outcome(function, x)


def test_a_clean_up_writes_even_after_an_error():
    table, count = torch.rand(4), torch.zeros(())

    def function(index):
        try:
            return table[index]
        finally:
            count.add_(1)

    step = graphed(function)
    for at in (1, 1, 1, 9):
        outcome(step, torch.tensor([at]))
    assert count == 4


def test_a_clean_up_learns_of_an_error():
    table, failures = torch.rand(4), []

    def function(index):
        done = False
        try:
            found = table[index]
            done = True
        finally:
            if not done:
                failures.append(1)
        return found

    step = graphed(function)
    settle(step, function, torch.tensor([1]))
    assert (outcome(step, torch.tensor([9])), failures) == (IndexError, [1])


def test_a_manager_that_only_restores_modes_does_not_stop_replays(device):
    table, last = torch.rand(4, device=device), torch.zeros(1, device=device)

    def function(index):
        with torch.no_grad():
            last.copy_(table[index])
        return last.mul_(2) + 1

    settle(graphed(function), function, torch.tensor([1], device=device))


@contextlib.contextmanager
def setting(write, inside, outside):
    write(inside)
    try:
        yield
    finally:
        write(outside)


FLAGS = {
    "determinism": (
        lambda: setting(torch.use_deterministic_algorithms, True, False),
        torch.are_deterministic_algorithms_enabled,
    ),
    "mkldnn": (lambda: torch.backends.mkldnn.flags(enabled=False), lambda: torch.backends.mkldnn.enabled),
    "cudnn": (lambda: torch.backends.cudnn.flags(enabled=False), lambda: torch.backends.cudnn.enabled),
    "attention": (lambda: sdpa_kernel(SDPBackend.MATH), torch.backends.cuda.flash_sdp_enabled),
    "device": (lambda: torch.device("meta"), torch.get_default_device),
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_section_runs_under_the_flags_that_are_set_round_it(device, name):
    (manager, read), seen = FLAGS[name], []
    look = eager(lambda y: seen.append(read()))

    def function(x):
        with manager():
            look(x + 1)
        look(x)
        return x * 2

    step, x = graphed(function), torch.rand(4, device=device)
    function(x)
    for _ in range(CALLS):
        step(x)
    assert seen == seen[:2] * (CALLS + 1) and read() == seen[1] != seen[0]
    if name in ("attention", "device"):
        assert replays(step) >= CALLS - 3, step.explain()


@pytest.mark.parametrize("name", ["mkldnn", "cudnn", "attention"])
def test_an_operator_runs_under_the_flags_that_are_set_round_it(device, name):
    manager, read = FLAGS[name]
    flagged = operator_of(lambda x: x + read())

    def function(x):
        with manager():
            inside = flagged(x)
        return inside, flagged(x)

    settle(graphed(function), function, torch.rand(4, device=device))


def test_a_kernel_is_chosen_by_the_flags_that_are_set_round_it():
    layer = torch.nn.Conv2d(8, 8, 3).requires_grad_(False)

    def function(x):
        with FLAGS["mkldnn"][0]():
            inside = layer(x)
        return inside, layer(x)

    settle(graphed(function), function, torch.randn(2, 8, 16, 16))


def heard(function, x):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(CALLS // 2):
            function(x)
            function(x)
        assert all(type(it[3]).__module__ != "graphsafe.runtime.tracing.warned" for it in warnings.filters)
    return [(str(it.message), it.filename, it.lineno) for it in seen if len(str(it.message)) == 1]


@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_warning_names_the_frame_that_it_would_eagerly(device, level):
    def function(x):
        warnings.warn("a", stacklevel=level)
        return x + 1

    step, x = graphed(function), torch.ones(4, device=device)
    found, expected = heard(step, x), heard(function, x)
    assert found == expected and replays(step) == CALLS - 1


def test_warnings_come_once_and_in_order(device):
    def warn(text):
        warnings.warn(text, stacklevel=1)

    noisy, section = operator_of(lambda x: warn("d") or x + 1), eager(lambda x: warn("b"))

    def function(x):
        warn("a")
        section(x)
        warn("c")
        return noisy(x)

    step, x = graphed(function), torch.ones(4, device=device)
    assert heard(step, x) == heard(function, x)
    assert replays(step) >= CALLS - 2, step.explain()


NATIVE = {
    "torch": lambda x: torch.tensor(x) + 1,
    "numpy": lambda x: x + float(np.log(0.0)),
    "kernel": lambda x: x + x[:1].std(),
}


@pytest.mark.parametrize("action", ["always", "error"])
@pytest.mark.parametrize("name", NATIVE)
def test_a_warning_from_native_code_follows_the_filters(device, name, action):
    def count(run):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter(action)
            for _ in range(CALLS):
                try:
                    run(x)
                except Warning as error:
                    seen.append(error)
        return len(seen)

    function, x = NATIVE[name], torch.ones(4, device=device)
    step = graphed(function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settle(step, function, x)
    assert count(step) == count(function)
