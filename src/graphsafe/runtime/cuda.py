"""The CUDA back end: graphs in a shared pool, and a full recovery when a capture fails."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

import torch

from graphsafe.runtime import collector, private
from graphsafe.runtime.backend import Recording
from graphsafe.runtime.capture_stream import CaptureStream
from graphsafe.runtime.memory import Layout, as_bytes
from graphsafe.runtime.player import Player
from graphsafe.runtime.tape import Tape
from graphsafe.runtime.tracing.warned import silenced

if TYPE_CHECKING:
    from graphsafe.runtime.parallel.schedule import Schedule

Step = Callable[[], None]
_REGISTERS_GENERATORS = torch.__version__ < "2.14.0.dev0"  # Later, a capture finds them by itself.


class CudaGraph:
    def __init__(self, held: list[object], steps: list[Step], schedules: Sequence[Schedule]) -> None:
        def replay() -> None:
            for step in steps:
                step()

        self.replay = steps[0] if len(steps) == 1 else replay
        weakref.finalize(self, collector.outlive_capture, held).atexit = False
        self.schedules = schedules


class CudaBackend:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs: weakref.WeakSet[CudaGraph] = weakref.WeakSet()
        self.pool: Any = None
        self._reserved = 0
        self._index, self._stream = device.index, torch.cuda.current_stream(device)
        self._handle = self._stream.cuda_stream

    @property
    def pool_bytes(self) -> int:
        return self._reserved if self.graphs else 0

    def measure_pool(self) -> None:
        segments = private.pool_snapshot(self.pool, with_history=False)["segments"]
        self._reserved = sum(segment["total_size"] for segment in segments)

    def begin(self, generators: Sequence[torch.Generator]) -> CudaRecording:
        return CudaRecording(self, generators)

    def open_pool(self) -> None:
        if not self.graphs:  # A pool dies with its last graph, and its name cannot be used again.
            if self.pool is not None:
                torch.cuda.empty_cache()  # Nothing else returns a dead pool's memory before it runs out.
            self.pool = torch.cuda.graph_pool_handle()

    def take_turn(self) -> None:
        if private.raw_current_stream(self._index) != self._handle:
            previous, self._stream = self._stream, torch.cuda.current_stream(self.device)
            self._handle = self._stream.cuda_stream
            self._stream.wait_stream(previous)

    def wait(self) -> None:
        if not private.really_capturing():
            self._stream.synchronize()


class CudaRecording(Recording):
    """The function runs on the capture stream. Segments, and the steps between them, run on the caller's."""

    executes = False

    def __init__(self, backend: CudaBackend, generators: Sequence[torch.Generator]) -> None:
        backend.open_pool()
        self._backend, self._generators = backend, [it for it in generators if it.device.type == "cuda"]
        self._borrowed = CaptureStream.borrow(backend.device)
        self._stream = self._borrowed.stream
        self._caller = torch.cuda.current_stream(backend.device)
        self._on_stream = torch.cuda.stream(self._stream)
        self._open = self._paused = self._abandoned = False
        self._held: list[object] = []  # What must not be destroyed during a capture.
        self._steps: list[Step] = []
        self._feed: Step | None = None  # Fills the results of the last step, just before the open segment.
        self._done = 0  # How many logged operations have run,
        self._inherited: dict[int, torch.UntypedStorage] = {}  # and the buffers that they left.
        self._on_stream.__enter__()
        try:
            self.resume()
        except BaseException:
            self.close()
            raise

    def receives_work(self) -> bool:
        return private.really_capturing()

    def size(self) -> int:
        from cuda.bindings import driver

        status, _, _, graph, *_ = driver.cuStreamGetCaptureInfo(driver.CUstream(self._stream.cuda_stream))
        if status == driver.CUresult.CUDA_SUCCESS:
            status, _, count = driver.cuGraphGetNodes(graph)
        # A capture that has no size is broken, and ending it will say why.
        return count if status == driver.CUresult.CUDA_SUCCESS else sys.maxsize

    def pause(self, tape: Tape) -> None:
        self._close_segment()
        self._mark_done(tape)
        torch.cuda.set_stream(self._caller)
        self._paused = True

    def in_replays(self, tensor: torch.Tensor, tape: Tape) -> torch.Tensor:
        if tensor.device != self._backend.device or (tape.buffer_of(tensor) or 0) < 0:
            return tensor.detach()
        # Holding the memory would keep later segments and other graphs from reusing it.
        return Layout.of(tensor).view(private.unowned(tensor.untyped_storage()), int(tensor.storage_offset()))

    def resume(self) -> None:
        torch.cuda.set_stream(self._stream)
        self._paused = False
        self._stream.wait_stream(self._caller)
        # A workspace made inside the capture lies in this pool, and lives as long as its graphs do.
        private.forget_cublas_workspaces()
        try:
            # The generators' seed tensors outlive this graph, so they must not be inference tensors,
            with torch.inference_mode(False):
                self._begin()
        except RuntimeError:
            self._begin()  # unless a hand-made graph has already made them so.

    def insert(self, step: Step, first_time: Step, tape: Tape) -> None:
        self._steps.append(step)
        self._feed = first_time
        self._mark_done(tape)

    def finish(self, tape: Tape) -> CudaGraph:
        self._close_segment()
        return self._graph_of_segments(())

    def abandon(self, tape: Tape, *, opaque: bool) -> bool:
        self._abandoned, usable = True, False
        if self._open:
            with suppress(RuntimeError):
                self._end()
                usable = True
        if opaque and not usable:
            return False
        if self._paused:
            torch.cuda.set_stream(self._stream)
        with torch.cuda.stream(self._stream), torch.inference_mode():
            self._stream.wait_stream(self._caller)
            self._run_feed()
            if opaque:  # The log lacks that launch, but the part of the graph that exists has it.
                self._graph.replay()
            alive = {at: it for at, it in tape.alive.items() if it.device == self._backend.device}
            given = {
                at: as_bytes(it).clone().untyped_storage()
                for at, it in self._inherited.items()
                if at not in alive
            }
            for storage in alive.values():
                _move_out_of_pool(storage)
            if not opaque:
                given |= {at: alive.pop(at) for at in self._inherited if at in alive}
                pending = [operation for operation in tape.operations[self._done :] if not operation.constant]
                Player(pending, tape.externals | given, alive).replay()
        self._stream.synchronize()  # The function may go on to use streams that waited only in the capture.
        return True

    def keep_in_step(self) -> None:
        # The function cannot just move to the caller's stream: it may hold this one, to fork or launch on.
        if not (self._open or private.really_capturing()):
            self._caller.wait_stream(self._stream)
            self._stream.wait_stream(self._caller)

    def as_caller(self) -> AbstractContextManager[None]:
        elsewhere = torch.cuda.current_stream().cuda_stream != self._stream.cuda_stream
        return torch.cuda.stream(None if elsewhere else self._caller)

    def close(self) -> None:
        if self._open:
            with suppress(RuntimeError):
                self._end()
        self._borrowed.give_back()
        self._on_stream.__exit__(None, None, None)
        if self._abandoned:  # The rest of the function ran on the capture stream.
            self._caller.wait_stream(self._stream)

    def _graph_of_segments(self, schedules: Sequence[Schedule]) -> CudaGraph:
        graph = CudaGraph(self._held, self._steps, schedules)
        self._backend.graphs.add(graph)
        self._backend.measure_pool()
        return graph

    def _new_graph(self) -> torch.cuda.CUDAGraph:
        return torch.cuda.CUDAGraph()

    def _begin(self) -> None:
        self._graph = self._new_graph()
        for generator in self._generators if _REGISTERS_GENERATORS else ():
            self._graph.register_generator_state(generator)
        self._graph.capture_begin(self._backend.pool, capture_error_mode="thread_local")
        self._open = True

    def _close_segment(self) -> None:
        empty = not self.size()
        self._end()
        if not (empty and self._held):  # One must live on, for the pool's sake.
            self._held.append(self._graph)
        with torch.cuda.stream(self._caller):
            self._caller.wait_stream(self._stream)
            self._run_feed()
            if not empty:
                self._replay_first()
                self._steps.append(self._graph.replay)

    def _replay_first(self) -> None:
        self._graph.replay()

    def _run_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed()

    def _mark_done(self, tape: Tape) -> None:
        self._done = len(tape.operations)
        self._inherited = {
            at: private.unowned(it) for at, it in tape.alive.items() if it.device == self._backend.device
        }

    def _end(self) -> None:
        self._open = False
        with torch.cuda.stream(self._stream), silenced():  # torch warns of an empty graph.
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
