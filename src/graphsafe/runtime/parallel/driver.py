"""The driver's calls that read a captured graph, change its edges, and launch it.

They go through ctypes: cuda-bindings 13.0 frees the data of edges before it returns them.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

FULL, DEPENDENT = 0, 0x10001  # An edge's data: ordinary, or a programmatic launch from its source's trigger.
_KERNEL, _MEMCPY, _MEMSET, _EMPTY = 0, 1, 2, 5
_COPY_BYTES = 200  # CUDA_MEMCPY3D, which is larger than a memset's parameters.
_NO_SUCH_VALUE = 1
_NODE_PRIORITIES = 8  # As torch instantiates its graphs.
_BUFFER, _BUFFER_SIZE = 1, 2  # Keys in a launch's `extra`.


class Edge(NamedTuple):
    source: int
    target: int
    data: int = FULL


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),
        ("parameters", ctypes.POINTER(c_void_p)),
        ("extra", ctypes.POINTER(c_void_p)),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    function = getattr(_library(), name, None)
    if function is None:
        raise RuntimeError(f"this driver has no {name}")
    if status := function(*args):
        raise RuntimeError(f"{name} failed with status {status}")


def frontier(stream: int) -> frozenset[int]:
    """The nodes that the next launch on a capturing stream would wait for."""
    status, nodes, data, count = c_int(), ctypes.POINTER(c_uint64)(), c_void_p(), c_size_t()
    wanted = byref(status), None, None, byref(nodes), byref(data), byref(count)
    _call("cuStreamGetCaptureInfo_v3", c_void_p(stream), *wanted)
    return frozenset(nodes[: count.value])


def nodes_of(graph: int) -> list[int]:
    count = c_size_t()
    _call("cuGraphGetNodes", c_void_p(graph), None, byref(count))
    nodes = (c_uint64 * count.value)()
    if count.value:
        _call("cuGraphGetNodes", c_void_p(graph), nodes, byref(count))
    return [*nodes]


def edges_of(graph: int) -> list[Edge]:
    count = c_size_t()
    _call("cuGraphGetEdges_v2", c_void_p(graph), None, None, None, byref(count))
    columns = [(c_uint64 * count.value)() for _ in Edge._fields]
    if count.value:
        _call("cuGraphGetEdges_v2", c_void_p(graph), *columns, byref(count))
    return [*map(Edge, *columns)]


def replace_edges(graph: int, old: Sequence[Edge], new: Sequence[Edge]) -> None:
    """The result is read back, since what was proved of the plan must hold for the graph itself."""
    for name, edges in (("cuGraphRemoveDependencies_v2", old), ("cuGraphAddDependencies_v2", new)):
        for alike in _batches(edges):
            columns = [(c_uint64 * len(alike))(*column) for column in zip(*alike, strict=True)]
            _call(name, c_void_p(graph), *columns, c_size_t(len(alike)))
    if set(edges_of(graph)) != set(new):
        raise RuntimeError("the driver made other edges than it was given")


def _batches(edges: Sequence[Edge]) -> list[list[Edge]]:
    """Driver 580 gives every edge in a call the data of the first."""
    return [[*alike] for _, alike in itertools.groupby(edges, lambda edge: edge.data)]


def remove_nodes(graph: int) -> None:
    for node in nodes_of(graph):
        _call("cuGraphDestroyNode", c_void_p(node))


def _type_of(node: int) -> int:
    kind = c_int()
    _call("cuGraphNodeGetType", c_void_p(node), byref(kind))
    return kind.value


def is_kernel(node: int) -> bool:
    return _type_of(node) == _KERNEL


def is_plain(node: int) -> bool:
    return _type_of(node) in (_KERNEL, _MEMCPY, _MEMSET, _EMPTY)


def parameters_of(node: int) -> bytes:
    """All that a plain node is given, with each argument on a boundary of 8 bytes."""
    kind = _type_of(node)
    if kind == _KERNEL:
        launch = _KernelNode()
        _call("cuGraphKernelNodeGetParams_v2", c_void_p(node), byref(launch))
        return b"".join(_arguments(launch))
    if kind in (_MEMCPY, _MEMSET):
        given = ctypes.create_string_buffer(_COPY_BYTES)
        _call(f"cuGraph{'Memcpy' if kind == _MEMCPY else 'Memset'}NodeGetParams", c_void_p(node), given)
        return given.raw
    return b""


def _arguments(launch: _KernelNode) -> Iterator[bytes]:
    if launch.parameters:
        name = "cuFuncGetParamInfo" if launch.function else "cuKernelGetParamInfo"
        for index, size in enumerate(_argument_sizes(name, launch.function or launch.kernel)):
            yield ctypes.string_at(launch.parameters[index], size) + bytes(-size % 8)
    elif launch.extra:
        keys = itertools.takewhile(lambda at: launch.extra[at], itertools.count(0, 2))
        extra = {launch.extra[at]: launch.extra[at + 1] for at in keys}
        size = c_size_t.from_address(extra[_BUFFER_SIZE]).value
        yield ctypes.string_at(extra[_BUFFER], size) + bytes(-size % 8)


def _argument_sizes(name: str, function: int) -> list[int]:
    ask, offset, size, sizes = getattr(_library(), name), c_size_t(), c_size_t(), list[int]()
    while not (status := ask(c_void_p(function), c_size_t(len(sizes)), byref(offset), byref(size))):
        sizes.append(size.value)
    if status != _NO_SUCH_VALUE:
        raise RuntimeError(f"{name} failed with status {status}")
    return sizes


class Instance:
    """An executable copy of a graph as it is now."""

    def __init__(self, graph: int, stream: int) -> None:
        self._handle, self._library = c_void_p(), _library()
        _call("cuGraphInstantiateWithFlags", byref(self._handle), c_void_p(graph), c_uint64(_NODE_PRIORITIES))
        _call("cuGraphUpload", self._handle, c_void_p(stream))  # Or its first launch would pay for that.

    def try_launch(self, stream: int) -> bool:
        return not self._library.cuGraphLaunch(self._handle, c_void_p(stream))

    def launch(self, stream: int) -> None:
        _call("cuGraphLaunch", self._handle, c_void_p(stream))

    def __del__(self) -> None:
        if self._handle:
            self._library.cuGraphExecDestroy(self._handle)
