"""The CUDA back end: graphs in a shared pool, and a full recovery when a capture fails."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from graphsafe.runtime import collector, private
from graphsafe.runtime.memory import as_bytes
from graphsafe.runtime.tape import Player, Tape


class _Graph:
    def __init__(self, graph: torch.cuda.CUDAGraph) -> None:
        self.replay = graph.replay
        weakref.finalize(self, collector.outlive_capture, graph).atexit = False


class CudaBackend:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self.pool: Any = None
        self._reserved = 0
        self._stream = torch.cuda.current_stream(device)

    @property
    def pool_bytes(self) -> int:
        return self._reserved if self.graphs else 0

    def measure_pool(self) -> None:
        segments = torch.cuda.memory_snapshot(self.pool, include_traces=False)
        self._reserved = sum(segment["total_size"] for segment in segments)

    def begin(self, generators: Sequence[torch.Generator]) -> CudaRecording:
        if not self.graphs:  # A pool dies with its last graph, and its name cannot be used again.
            if self.pool is not None:
                torch.cuda.empty_cache()  # Nothing else returns a dead pool's memory before it runs out.
            self.pool = torch.cuda.graph_pool_handle()
        return CudaRecording(self, generators)

    def take_turn(self) -> None:
        if private.raw_current_stream(self.device.index) != self._stream.cuda_stream:
            previous, self._stream = self._stream, torch.cuda.current_stream(self.device)
            self._stream.wait_stream(previous)

    def wait(self) -> None:
        if not private.really_capturing():
            self._stream.synchronize()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One of our own: torch hands its few streams round, and a shared one would bring in others' work."""
    from cuda.bindings import driver

    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # Makes the device's context current on this thread.
        status, stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cannot create a stream to capture on: {status}")
    return torch.cuda.ExternalStream(int(stream), device)


class CudaRecording:
    executes = False

    def __init__(self, backend: CudaBackend, generators: Sequence[torch.Generator]) -> None:
        self._backend = backend
        self._stream = _capture_stream(backend.device)
        self._caller = torch.cuda.current_stream(backend.device)
        self._on_stream = torch.cuda.stream(self._stream)
        self._open = self._abandoned = False
        self._stream.wait_stream(self._caller)
        self._on_stream.__enter__()
        try:
            # A workspace made inside the capture lies in this pool, and lives as long as its graphs do.
            private.forget_cublas_workspaces()
            try:
                # The generators' seed tensors outlive this graph, so they must not be inference tensors,
                with torch.inference_mode(False):
                    self._begin(generators)
            except RuntimeError:
                self._begin(generators)  # unless a hand-made graph has already made them so.
        except BaseException:
            self.close()
            raise

    def _begin(self, generators: Sequence[torch.Generator]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        for generator in generators:
            self._graph.register_generator_state(generator)
        self._graph.capture_begin(self._backend.pool, capture_error_mode="thread_local")
        self._open = True

    def receives_work(self) -> bool:
        return private.really_capturing()

    def finish(self, tape: Tape) -> _Graph:
        self._end()
        with torch.cuda.stream(self._caller):
            self._caller.wait_stream(self._stream)
            self._graph.replay()
        graph = _Graph(self._graph)
        self._backend.graphs.add(graph)
        self._backend.measure_pool()
        return graph

    def abandon(self, tape: Tape, *, opaque: bool) -> bool:
        self._abandoned, usable = True, False
        if self._open:
            with suppress(RuntimeError):
                self._end()
                usable = True
        if opaque and not usable:
            return False
        with torch.cuda.stream(self._stream), torch.inference_mode():
            alive = tape.alive
            if opaque:  # The log lacks that launch, but the part of the graph that exists has it.
                self._graph.replay()
            for storage in alive.values():
                _move_out_of_pool(storage)
            if not opaque:
                Player(tape, alive).replay()
        self._stream.synchronize()  # The function may go on to use streams that waited only in the capture.
        return True

    def close(self) -> None:
        if self._open:
            with suppress(RuntimeError):
                self._end()
        self._on_stream.__exit__(None, None, None)
        if self._abandoned:  # The rest of the function ran on the capture stream.
            self._caller.wait_stream(self._stream)

    def _end(self) -> None:
        self._open = False
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                self._graph.capture_end()
            except RuntimeError:
                self._unwind()
                raise
            finally:
                private.forget_cublas_workspaces()

    def _unwind(self) -> None:
        """Give torch an empty, valid capture to end.

        When `capture_end` fails, it skips releasing the generators and both allocators. Letting it
        succeed undoes exactly what `capture_begin` did, whatever that is in this version of torch.
        """
        from cuda.bindings import driver

        stream = driver.CUstream(self._stream.cuda_stream)
        driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        with suppress(RuntimeError):  # A version that has cleaned up by itself objects, after ending it.
            self._graph.capture_end()


def _move_out_of_pool(storage: torch.UntypedStorage) -> None:
    """The function keeps these tensors, and other graphs in the pool use their memory as scratch."""
    contents = as_bytes(storage).clone()
    storage.resize_(0)
    storage.resize_(contents.numel())
    as_bytes(storage).copy_(contents)
