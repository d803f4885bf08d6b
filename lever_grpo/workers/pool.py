"""A pool of lasting worker processes, which grows while calls have to wait for one."""

import asyncio
import os
import time
import weakref
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import psutil

from lever_grpo.workers.calls import Call, CallFailure, Home, Instance, InstanceLost
from lever_grpo.workers.event_loop import event_loop
from lever_grpo.workers.process import Interrupted, WorkerProcess

_PATIENCE = 0.02  # seconds; a call that takes longer is worth another worker
_SPARE_MEMORY = 0.25  # the share of the machine's that no further worker may take
_LOST = "lost its instance with a worker, and made again it answered differently"


class Worker:
    """A place in a pool. When its process is killed, a new one takes over, with its instances."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()  # held by the call that has the main thread
        self.homes = weakref.WeakSet[Home]()
        self.process: WorkerProcess | None = None
        self.is_loading = True
        # Each instance's calls so far, with their results.
        self.histories = weakref.WeakKeyDictionary[Instance, list[tuple[Call, Any]]]()

    async def ready_for(self, call: Call) -> WorkerProcess:
        """Return a process that has the call's code and instances. No time limit covers loading."""
        if self.process is None or not self.process.is_alive:
            self.process = WorkerProcess()
        process = self.process
        for number in process.instances - {instance.number for instance in self.histories}:
            process.forget(number)
        for instance in call.instances:
            history = self.histories.setdefault(instance, [])
            if instance.number not in process.instances:
                await self._restore(process, instance, history)
        await self._load(process, call)
        return process

    def record(self, call: Call, outcome: Any) -> None:
        """Note a call that has changed its instance, and has not ended the process."""
        if call.changes_instance and getattr(outcome, "kind", "") not in ("timeout", "crash"):
            self.histories[call.instances[0]].append((replace(call, instances=()), outcome))

    async def _load(self, process: WorkerProcess, call: Call) -> None:
        try:
            if call.code.source not in process.loaded:
                self.is_loading = True
                await (await process.begin(Call(callable, call.code)))
                process.loaded.add(call.code.source)
        finally:
            self.is_loading = False

    async def _restore(
        self, process: WorkerProcess, instance: Instance, history: list[tuple[Call, Any]]
    ) -> None:
        """Make an instance again by repeating its calls, which have to answer as they did."""
        for earlier, expected in history:
            await self._load(process, earlier)
            try:
                outcome = await (await process.begin(replace(earlier, instances=(instance,))))
            except CallFailure as failure:
                outcome = failure
            both_failed = isinstance(outcome, CallFailure) and isinstance(expected, CallFailure)
            if not both_failed and outcome != expected:
                raise InstanceLost(_LOST, _LOST)
        process.instances.add(instance.number)


class ProcessPool:
    """Makes calls in up to `size` processes, and up to `calls_at_once` of them at a time."""

    is_inline = False

    def __init__(self, size: int, calls_at_once: int | None = None) -> None:
        self.size = size
        self._workers: list[Worker] = []
        self._admission = asyncio.Semaphore(calls_at_once) if calls_at_once else nullcontext()
        self._queue = asyncio.Lock()  # of the calls that any worker can make
        self._freed = asyncio.Event()
        self._calls_made = 0
        self._seconds_held = 0.0  # for which they have held a main thread
        weakref.finalize(self, _stop, self._workers).atexit = False  # then the guards see to it

    def submit(self, call: Call) -> Future[Any]:
        """Start a call, and return at once. Cancelling the future withdraws it."""
        return asyncio.run_coroutine_threadsafe(self._make(call), event_loop("workers"))

    def close(self) -> None:
        """End the processes and all their children. A later call starts new ones."""
        if stopping := _stop(self._workers):
            stopping.result()

    async def _make(self, call: Call) -> Any:
        async with self._admission:
            while True:
                worker = await self._take_turn(call)
                try:
                    outcome = await self._attempt(worker, call)
                except Interrupted:
                    if call.is_repeatable:
                        continue
                    problem = "was ended when another call had its worker killed"
                    raise CallFailure(problem, problem, "crash") from None
                except CallFailure as failure:
                    if not isinstance(failure, InstanceLost):
                        worker.record(call, CallFailure(*failure.args))  # without its frames
                    raise
                worker.record(call, outcome)
                return outcome

    async def _attempt(self, worker: Worker, call: Call) -> Any:
        """Make a call in its turn, which ends as soon as the main thread is free."""
        future = None
        try:
            try:
                process = await worker.ready_for(call)
                future = await process.begin(call)
                began = time.monotonic()
                await process.is_free.wait()
                self._calls_made += 1
                self._seconds_held += time.monotonic() - began
            finally:
                worker.turn.release()
                self._freed.set()
            return await future
        finally:
            if future:
                future.cancel()

    async def _take_turn(self, call: Call) -> Worker:
        """Wait for the worker that has the call's instances, or else for any that is free."""
        if call.instances:
            worker = self._settle(call.instances[0].home)
            await worker.turn.acquire()
            return worker
        async with self._queue:
            while not (free := [x for x in self._workers if not x.turn.locked()]):
                self._freed.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._freed.wait(), _PATIENCE * bool(self._workers))
                if not self._freed.is_set():
                    self._grow()
            await free[0].turn.acquire()
            return free[0]

    def _settle(self, home: Home) -> Worker:
        """Return a home's worker. A new home gets the emptiest, or its own if calls are slow."""
        if home.worker is None:
            is_slow = self._seconds_held > _PATIENCE * self._calls_made
            if not self._workers or (is_slow and all(x.homes for x in self._workers)):
                self._grow(at_once=self.size)
            home.worker = min(self._workers, key=lambda worker: len(worker.homes))
            home.worker.homes.add(home)
        worker: Worker = home.worker
        return worker

    def _grow(self, at_once: int = os.cpu_count() or 1) -> None:
        """Add a worker, unless `at_once` are still loading, or memory is short for one more."""
        loading = sum(worker.is_loading for worker in self._workers)
        if self._workers:
            first = self._workers[0]
            if len(self._workers) >= self.size or loading >= at_once or first.is_loading:
                return
            memory = psutil.virtual_memory()
            needed = (loading + 1) * (first.process.memory() if first.process else 0)
            if memory.available - needed < _SPARE_MEMORY * memory.total:
                return
        self._workers.append(Worker())


def _stop(workers: list[Worker]) -> Future[Any] | None:
    async def stop_all() -> None:
        await asyncio.gather(*(worker.process.stop() for worker in workers if worker.process))

    return asyncio.run_coroutine_threadsafe(stop_all(), event_loop("workers")) if workers else None
