"""Runs a reward function in processes that can be killed."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

from cohort._rewards.messages import Failure, Group, Loaded, Scores, Target
from cohort._rewards.process import LOAD_TIMEOUT, Process

# How long a group waits for a process before the pool starts another.
_GROW_DELAY = 0.05


@dataclass
class _Call:
    group: Group
    result: asyncio.Future[Scores | Failure]
    taken: bool = False
    repeated: bool = False


class Pool:
    """Starts with one process, and adds more while groups have to wait."""

    def __init__(
        self, target: Target, processes: int, timeout: float, report: Callable[[Failure], None]
    ) -> None:
        self._target = target
        self._limit = processes
        self._timeout = timeout
        self._report = report
        self._queue: asyncio.Queue[_Call] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loading = 0
        self.size = 0  # With those that are loading.
        self.loaded: Loaded | None = None

    async def start(self) -> Failure | None:
        self.size = 1
        process = await self._load()
        if isinstance(process, Failure):
            return process
        self._add_task(process)
        return None

    async def close(self) -> None:
        self._limit = 0
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def score(self, group: Group) -> Scores:
        """If the group fails, tries each completion alone, so that one cannot spoil the rest."""
        results = [await self._run(group)]
        if isinstance(results[0], Failure) and len(group.completions) > 1:
            singles = (replace(group, completions=[one]) for one in group.completions)
            results = await asyncio.gather(*map(self._run, singles))
        return Scores.joined(results)

    async def _run(self, group: Group) -> Scores | Failure:
        loop = asyncio.get_running_loop()
        call = _Call(group, loop.create_future())
        self._queue.put_nowait(call)
        loop.call_later(_GROW_DELAY, self._grow_for, call)
        result = await call.result
        for value in [result] if isinstance(result, Failure) else result.values:
            if isinstance(value, Failure):
                self._report(value)
        return result

    def _grow_for(self, call: _Call) -> None:
        if not call.taken and self.size < self._limit and self._loading < self._queue.qsize():
            self.size += 1
            self._add_task(None)

    def _add_task(self, process: Process | None) -> None:
        task = asyncio.create_task(self._serve(process))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _load(self) -> Process | Failure:
        try:
            process = Process("cohort._rewards.child")
        except OSError as error:
            return Failure("crash", f"no process could be started: {error.strerror}")
        self._loading += 1
        try:
            reply: Failure | Loaded = await process.ask(self._target, LOAD_TIMEOUT)
        except asyncio.CancelledError:
            await process.close()
            raise
        finally:
            self._loading -= 1
        if isinstance(reply, Loaded):
            self.loaded = reply
            return process
        await process.close()
        return reply

    async def _serve(self, first: Process | None) -> None:
        """Keeps one place in the pool filled, until a process fails to load."""
        process = first or await self._load()
        while not isinstance(process, Failure):
            try:
                await self._drain(process)
            finally:
                await process.close()
            process = await self._load()
        self._report(replace(process, summary=f"a new process failed to load: {process.summary}"))
        self.size -= 1
        # The function may have a device that holds only so many copies of it.
        self._limit = max(self.size, 1)
        while self.size == 0 and not self._queue.empty():
            call = self._queue.get_nowait()
            call.taken = True
            if not call.result.done():
                call.result.set_result(process)

    async def _drain(self, process: Process) -> None:
        while process.alive:
            call = await self._queue.get()
            if not process.alive:  # It died while idle, through no fault of this group's.
                self._queue.put_nowait(call)
                return
            call.taken = True
            if call.result.done():  # The caller's deadline has passed.
                continue
            result = await process.ask(call.group, self._timeout)
            # So too here, unless reading the group is what kills it.
            if process.left_unread and not call.repeated:
                call.repeated = True
                self._queue.put_nowait(call)
            elif not call.result.done():
                call.result.set_result(result)
