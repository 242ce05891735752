"""Code that uploads constants, or works on the host, and must replay all the same."""

import math

import numpy as np
import pytest
import torch
from support.graphs import assert_same, bare_graph, blamed, replays, settle

from graphsafe import graphed

TABLE = np.arange(5, dtype=np.float32)


def assign(index, value):
    def function(x):
        y = x * 2
        y[index(y)] = value
        return y

    return function


def written_constant(x):
    total = torch.tensor([1.0, 2, 3, 4, 5], device=x.device)
    total += x
    return total


def filled_on_the_host(x):
    mask = torch.zeros(5)
    mask[1], mask[3] = 1, 2
    first = mask.to(x.device, copy=True)
    mask *= 3
    return x * first + mask.to(x.device)


CONSTANTS = {
    "number": lambda x: x * torch.tensor(0.5, device=x.device),
    "host number": lambda x: x * torch.tensor(0.5),
    "list": lambda x: x + x.new_tensor([1, 2, 3, 4, 5]),
    "as_tensor": lambda x: x + torch.as_tensor([[1.0], [2]], dtype=torch.float64, device=x.device),
    "empty": lambda x: torch.cat([torch.tensor([], device=x.device), x]),
    "list index": lambda x: x[[0, -1]],
    "host index": lambda x: x[torch.arange(1, 4)],
    "assignment": assign(lambda y: 0, 1.0),
    "assignment to a slice": assign(lambda y: slice(1, 3), 7),
    "assignment through a list": assign(lambda y: [0, 2], 1.0),
    "assignment through a mask": assign(lambda y: y > 0, 0.0),
    "masked_fill": lambda x: x.masked_fill(x > 0, torch.tensor(-math.inf, device=x.device)),
    "where": lambda x: torch.where(x > 0, x, torch.tensor(-1.0)),
    "array": lambda x: x + torch.from_numpy(TABLE[::-1].copy()).to(x.device) + torch.tensor(TABLE).to(x),
    "computed on the host": lambda x: x * torch.exp(torch.arange(5) * -math.log(10)).to(x.device),
    "written": written_constant,
    "filled": filled_on_the_host,
    "returned": lambda x: (x + 1, torch.tensor([1, 2])),
}


@pytest.mark.parametrize("name", CONSTANTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_constants_replay_inside_the_graph(device, name, mode):
    function = CONSTANTS[name]
    step = graphed(function, strict=True)
    for _ in range(4):
        x = torch.randn(5, device=device)
        with mode():
            assert_same(step(x), function(x))
    assert replays(step) == 3
    assert not step._router.cache.latest.trace.on_host


def test_a_constant_follows_the_python_state_that_it_is_built_from(device):
    table, weights = np.ones(2, dtype=np.float32), [1.0, 2.0]

    def function(x):
        return x * torch.tensor(weights, device=x.device) + torch.from_numpy(table).to(x.device)

    step, x = graphed(function, strict=True), torch.ones(2, device=device)
    settle(step, function, x)
    weights[0] = 5.0
    settle(step, function, x)
    table[1] = 9
    settle(step, function, x)


def test_arrays_that_are_not_constants_fall_back(device):
    small, large = np.zeros(2, dtype=np.float32), np.zeros(1 << 19, dtype=np.float32)
    reading = graphed(lambda x: x + torch.tensor(large[:2], device=x.device))
    writing = graphed(lambda x: torch.from_numpy(small).copy_(x).sum())
    for value in range(4):
        large[0], x = value, torch.full((2,), float(value), device=device)
        assert (reading(x)[0].item(), writing(x).item(), small[0]) == (2 * value, 2 * value, value)
    assert blamed(reading)[0] == blamed(writing)[0] == "H2"


@pytest.mark.parametrize("source", [np.random, np.random.default_rng(0), np.random.RandomState(0)])
def test_numpy_draws_are_not_frozen_even_when_the_first_two_agree(device, source):
    step = graphed(lambda x: x + (source.random() > 0.9))
    assert {step(torch.zeros(1, device=device)).item() for _ in range(200)} == {0, 1}
    assert replays(step) == 0


@pytest.mark.parametrize("new_generator", [False, True])
def test_a_denoising_loop_with_its_own_generator(device, new_generator):
    net = torch.nn.Sequential(torch.nn.Linear(9, 16), torch.nn.SiLU(), torch.nn.Linear(16, 8)).to(device)
    betas = [0.02 * step for step in range(1, 11)]

    def denoise(x, generator):
        for step in reversed(range(10)):
            t = torch.tensor([step / 10], device=x.device).expand(len(x), 1)
            x = (x - betas[step] * net(torch.cat([x, t], 1))) / math.sqrt(1 - betas[step])
            if step:
                x = x + betas[step] ** 0.5 * torch.randn(x.shape, generator=generator, device=x.device)
        return x

    step = graphed(denoise, strict=True)
    ours, theirs = (torch.Generator(device).manual_seed(0) for _ in range(2))
    for seed in range(5):
        if new_generator:
            ours, theirs = (torch.Generator(device).manual_seed(seed) for _ in range(2))
        x = torch.randn(2, 8, device=device)
        assert_same((step(x, ours), ours.get_state()), (denoise(x, theirs), theirs.get_state()))
    assert replays(step) == 4


def test_a_generator_that_is_both_an_argument_and_state(device):
    def make():
        own, other = (torch.Generator(device).manual_seed(seed) for seed in (1, 2))

        def function(x, generator):
            return [torch.rand(2, generator=it, device=device) + x for it in (generator, own)]

        return function, [other] * 3 + [own] * 3 + [other]

    (ours, our_turns), (theirs, their_turns) = make(), make()
    step, x = graphed(ours), torch.zeros(2, device=device)
    assert_same([step(x, it) for it in our_turns], [theirs(x, it) for it in their_turns])
    assert replays(step) == 5


def host_work():
    offloaded, calls, pinned = torch.nn.Linear(4, 4), torch.zeros(()), torch.zeros(4).pin_memory()
    return {
        "scalar": lambda x, host: x * host[0] + 1,
        "upload": lambda x, host: x.sin() + host.to("cuda", non_blocking=True),
        "layer": lambda x, host: offloaded((x * 2).cpu() + torch.tensor([1.0])).cuda() * x,
        "counter": lambda x, host: (x + 1) * calls.add_(1) + x,
        "draw": lambda x, host: x.cos() + torch.randn(4).cuda(),
        "download": lambda x, host: (x * 2).to("cpu", non_blocking=True),
        "into an argument": lambda x, host: host.copy_(x * 2).cuda() + 1,
        "staging": lambda x, host: x + pinned.copy_(host).to("cuda") * 2,
        "index": lambda x, host: (x * 2)[host.argsort()],
    }


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    ["scalar", "upload", "layer", "counter", "draw", "download", "into an argument", "staging", "index"],
)
def test_work_on_the_host_runs_in_every_call(name):
    def outcomes(wrap):
        torch.manual_seed(0)
        step, found = wrap(host_work()[name]), []
        for _ in range(5):
            host = torch.randn(4).pin_memory()
            found.append((step(torch.randn(4, device="cuda"), host), host))
        torch.cuda.synchronize()
        return step, found

    step, found = outcomes(lambda function: graphed(function, strict=True))
    assert_same(found, outcomes(lambda function: function)[1])
    assert replays(step) == 4


@pytest.mark.gpu
def test_a_bare_graph_freezes_a_host_scalar():
    scale = torch.ones(())
    bare = bare_graph(lambda x: x * scale, torch.ones(1, device="cuda"))
    scale.fill_(5)
    assert bare(torch.ones(1, device="cuda")).item() == 1


def test_a_staging_buffer_may_be_rewritten_as_soon_as_the_call_returns(device):
    on_gpu, weight = device == "cuda", torch.ones(4096 if device == "cuda" else 4, 4, device=device)
    staging = torch.zeros(4, pin_memory=on_gpu)

    def function(host):
        slow = (weight @ weight.T @ weight.new_ones(len(weight), len(weight))).sum() * 0
        return host.to(device, non_blocking=True) + slow

    def results(run):
        if on_gpu:
            torch.cuda._sleep(10**9)  # So that even the first upload is still pending when its call ends.
        found = [run(staging.fill_(value)).clone() for value in range(6)]
        return [it[0].item() for it in found]

    if on_gpu:
        results(function)  # Loading a kernel waits for the device.
        assert results(function)[0] != 0
    step = graphed(function, strict=True)
    assert (results(step), replays(step)) == (list(range(6)), 5)
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function(staging)
        assert results(lambda _: (graph.replay(), result)[1]) != list(range(6))
