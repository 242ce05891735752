"""Drives the step loop from asyncio, and tells each caller what is new.

A GPU's steps are launched on the event loop itself, which then does its other work until the device is done.
A thread would have to win the GIL back after every call to torch, and under load that costs more than a step.
Steps that compute on a CPU take the host's own time, so they do get a thread.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from weakref import WeakKeyDictionary

from graphsafe.engine.completion import Completion
from graphsafe.engine.loop import Loop
from graphsafe.engine.outputs import Delta
from graphsafe.errors import EngineError, InputError, first_line

_LONGEST_SILENCE_STEPS = 32  # Of a stream, when the device leaves the host no time to spare.
_MOST_UNREAD_TOKENS = 1024  # Of a stream. Past this it is paused, until its reader has caught up.

Streamed = tuple[Completion, Delta]
_News = tuple[Completion, Delta | Exception | None]  # None says only that it has ended.


class Driver:
    def __init__(self, loop: Loop) -> None:
        threaded = loop.runner.executor.uses_host
        self._loop: Loop | None = loop
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="graphsafe-steps") if threaded else None
        self.step_failure: EngineError | None = None  # Of the last step that raised.
        self._pumps: WeakKeyDictionary[asyncio.AbstractEventLoop, _Pump] = WeakKeyDictionary()

    @property
    def loop(self) -> Loop:
        return self.require_open()

    @property
    def failure(self) -> Exception | None:
        """A rank may also die while nothing runs."""
        leader = self._loop and self._loop.runner.executor.leader
        return self.step_failure or (leader.failure if leader else None)

    def require_open(self) -> Loop:
        if self._loop is None:
            raise InputError("this LLM has been closed")
        return self._loop

    @property
    def closed(self) -> bool:
        return self._loop is None

    @property
    def unfinished(self) -> int:
        """The completions that the running event loop waits for."""
        pump = self._pumps.get(asyncio.get_running_loop())
        return len(pump.listeners) if pump else 0

    async def finish(self, completions: list[Completion]) -> None:
        async with aclosing(self._follow(completions, streamed=False)) as news:
            async for _ in news:
                pass

    def stream(self, completions: list[Completion]) -> AsyncGenerator[list[Streamed], None]:
        """Yields all that has come since it was last asked, so a slow reader holds up nobody but itself."""
        return self._follow(completions, streamed=True)

    def fail_all(self, error: Exception) -> None:
        """All who wait on the running event loop."""
        if pump := self._pumps.get(asyncio.get_running_loop()):
            pump.fail_all(error)

    def close(self) -> None:
        loop, thread = self.loop, self.thread
        self._loop = self.thread = None
        if thread:
            thread.shutdown()
        loop.close()
        self.step_failure = None  # Its traceback holds the model.

    async def _follow(
        self, completions: list[Completion], *, streamed: bool
    ) -> AsyncGenerator[list[Streamed], None]:
        listener, pump = _Listener(completions, streamed=streamed), self._running_pump()
        try:
            for completion in completions:
                completion.changes, pump.listeners[completion] = pump.changed, listener
            self.loop.submit(completions)
            while listener.unfinished or listener.deltas:
                await listener.woken.wait()
                listener.woken.clear()
                if listener.error:
                    raise listener.error
                deltas, listener.deltas, listener.unread = listener.deltas, [], 0
                if listener.paused:
                    listener.paused = False
                    self.loop.pause(completions, False)
                    self._running_pump()
                yield deltas
        finally:
            pump.drop(completions)
            if not pump.running:  # It has yet to hear that these have gone.
                self._running_pump()

    def _running_pump(self) -> _Pump:
        event_loop = asyncio.get_running_loop()
        pump = self._pumps[event_loop] = self._pumps.get(event_loop) or _Pump(self)
        if not pump.running:
            pump.running = True
            event_loop.call_soon(self._turn, pump)  # Later, so that tasks that start together share a step.
        return pump

    def _turn(self, pump: _Pump) -> None:
        event_loop = asyncio.get_running_loop()
        if not pump.listeners:
            del self._pumps[event_loop]
        elif all(it.paused for it in pump.listeners.values()):
            pump.running = False
        elif self.thread:
            step = event_loop.run_in_executor(self.thread, pump.work)
            step.add_done_callback(lambda _: pump.deliver(step.result()))
            step.add_done_callback(lambda _: event_loop.call_soon(self._turn, pump))
        else:
            try:
                pump.deliver(pump.work())
            finally:
                event_loop.call_soon(self._turn, pump)


class _Listener:
    """What one caller waits for."""

    def __init__(self, completions: list[Completion], *, streamed: bool) -> None:
        self.completions, self.unfinished = completions, len(completions)
        self.streamed, self.woken = streamed, asyncio.Event()
        self.unread, self.paused = 0, False  # The tokens in `deltas`, and whether they are too many.
        self.deltas: list[Streamed] = []
        self.error: Exception | None = None


class _Pump:
    """The callers on one event loop, for as long as there are any."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._threaded = driver, driver.thread is not None
        self.running = False
        self.listeners: dict[Completion, _Listener] = {}
        self.changed: dict[Completion, None] = {}  # The step loop adds to it, whoever drives that.
        self._untold: OrderedDict[Completion, None] = OrderedDict()  # Streams, the longest silent first.

    def work(self) -> list[_News] | Exception:
        """Advance the steps if the device is ready, and otherwise spend a little of the wait on a stream."""
        try:
            loop = self._driver.loop
            if not loop.awaits_device:
                loop.advance(wait=self._threaded)
            return loop.between_steps(self._gather) if self.changed or self._untold else []
        except Exception as error:
            if self._driver.closed:
                return error
            failure = self._driver.step_failure = EngineError(f"the engine failed: {first_line(error)}")
            failure.__cause__ = error
            return failure

    def deliver(self, all_news: list[_News] | Exception) -> None:
        if isinstance(all_news, Exception):
            self.fail_all(all_news)
            return
        for completion, news in all_news:
            if (listener := self.listeners.get(completion)) is None:
                continue
            if isinstance(news, Delta):
                listener.deltas.append((completion, news))
                listener.unread += len(news.token_ids)
                if listener.unread > _MOST_UNREAD_TOKENS + len(listener.completions) and not listener.paused:
                    listener.paused = True
                    self._driver.loop.pause(listener.completions, True)
            elif news is not None:
                listener.error = listener.error or news
            if not isinstance(news, Delta) or news.finish_reason:
                listener.unfinished -= 1
                del self.listeners[completion]
            if listener.deltas or listener.error or not listener.unfinished:
                listener.woken.set()

    def fail_all(self, error: Exception) -> None:
        for listener in self.listeners.values():
            listener.error = error
            listener.woken.set()
        self.drop(list(self.listeners))

    def drop(self, completions: Collection[Completion]) -> None:
        for completion in completions:
            self.listeners.pop(completion, None)
        if not self._driver.closed:
            self._driver.loop.cancel(completions)

    def _gather(self) -> list[_News]:
        """A first token and an end are due at once. Other tokens wait their turn, and may go out together."""
        due = []
        for completion in self.changed:
            streamed = (listener := self.listeners.get(completion)) and listener.streamed
            if completion.finish_reason or (streamed and not completion.has_streamed):
                self._untold.pop(completion, None)
                due.append(completion)
            elif streamed:
                self._untold[completion] = None
        share = len(self._untold) // (1 if self._threaded else _LONGEST_SILENCE_STEPS) if self.changed else 0
        due += [self._untold.popitem(last=False)[0] for _ in range(min(1 + share, len(self._untold)))]
        self.changed.clear()
        return [news for completion in due if (news := self._news_of(completion))]

    def _news_of(self, completion: Completion) -> _News | None:
        if (listener := self.listeners.get(completion)) is None:
            return None
        if completion.error or not listener.streamed:
            return completion, completion.error
        delta = completion.take_delta()
        return None if delta is None else (completion, delta)
