"""Helpers for testing `graphed` against the eager program."""

import linecache

import torch

from graphsafe.runtime import Opaque


class Hidden(Opaque):
    """State that the guards have been told to leave alone."""

    def __init__(self, value=None):
        self.value = value


def replays(step):
    return step.stats().replays


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def settle(step, function, *args, **kwargs):
    """Call a pure function until it replays, comparing each result with the eager one."""
    before = replays(step)
    for _ in range(3):
        assert_same(step(*args, **kwargs), function(*args, **kwargs))
    assert replays(step) >= before + 2, step.explain()


def blamed(step):
    """The hazard and the source line of the first fallback."""
    fallback = step.stats().fallbacks[0]
    return fallback.hazard, linecache.getline(fallback.file, fallback.line).strip()


def bare_graph(function, *args):
    """What people write by hand: warm up, capture, and keep the buffers. Returns a function that replays."""
    fixed = [tensor.clone() for tensor in args]
    function(*fixed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*fixed)

    def replay(*given):
        for buffer, tensor in zip(fixed, given, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return result

    return replay
