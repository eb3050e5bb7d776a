"""Runs a reward function in processes that can be killed."""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cohort._rewards.messages import HEADER, Failure, Group, Loaded, Scores, Target, frame

# A reward may load a model as it is imported.
_LOAD_TIMEOUT = 600.0
# How long a group waits for a process before the pool starts another.
_GROW_DELAY = 0.05

# A new interpreter, because neither gRPC nor CUDA survives a fork.
_BOOTSTRAP = """import sys
sys.path[:] = [folder for folder in sys.path if folder]
import json
sys.path[:], descriptors = json.loads(sys.argv.pop())
from cohort._rewards.child import main
main(*descriptors)
"""


class _Process:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._writer: asyncio.StreamWriter | None = None
        descriptors = [theirs.fileno(), self._stacks.fileno()]
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-B", "-u", "-c", _BOOTSTRAP, json.dumps([sys.path, descriptors])],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=descriptors,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    async def ask(self, message: Target | Group, timeout: float) -> Any:
        """Returns the reply, or a Failure after killing a process that gives none."""
        try:
            return await asyncio.wait_for(self._exchange(message), timeout)
        except asyncio.TimeoutError:
            self._child.send_signal(signal.SIGUSR1)
            for _ in range(20):
                await asyncio.sleep(0.05)
                if os.fstat(self._stacks.fileno()).st_size > 0:
                    break
            await self._kill()
            return Failure("timeout", f"no result within {timeout:g} s", self._read_stacks())
        except (asyncio.IncompleteReadError, ConnectionError):
            code = await self._kill()
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            return Failure("crash", f"its process ended with {how}", self._read_stacks())

    async def close(self) -> None:
        await self._kill()
        (self._writer or self._socket).close()
        self._stacks.close()

    async def _exchange(self, message: Target | Group) -> Any:
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._writer.write(frame(message))
        (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        return pickle.loads(await self._reader.readexactly(size))

    async def _kill(self) -> int:
        if self._child.returncode is None:
            # The supervisor also ends what the function has started. Without one, the group goes.
            self._child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._child.wait, 10)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        return await asyncio.to_thread(self._child.wait)

    def _read_stacks(self) -> str:
        return os.pread(self._stacks.fileno(), 1 << 14, 0).decode(errors="replace")


@dataclass
class _Call:
    group: Group
    result: asyncio.Future[Scores | Failure]
    taken: bool = False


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
        scores = Scores([])
        for result in results:
            if isinstance(result, Failure):
                scores.values.append(result)
                continue
            scores.values.extend(result.values)
            for name, values in result.metrics.items():
                scores.metrics.setdefault(name, []).extend(values)
        return scores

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

    def _add_task(self, process: _Process | None) -> None:
        task = asyncio.create_task(self._serve(process))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _load(self) -> _Process | Failure:
        try:
            process = _Process()
        except OSError as error:
            return Failure("crash", f"no process could be started: {error.strerror}")
        self._loading += 1
        try:
            reply: Failure | Loaded = await process.ask(self._target, _LOAD_TIMEOUT)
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

    async def _serve(self, first: _Process | None) -> None:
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

    async def _drain(self, process: _Process) -> None:
        while process.alive:
            call = await self._queue.get()
            if not process.alive:  # It died while idle, through no fault of this group's.
                self._queue.put_nowait(call)
                return
            call.taken = True
            if call.result.done():  # The caller's deadline has passed.
                continue
            result = await process.ask(call.group, self._timeout)
            if not call.result.done():
                call.result.set_result(result)
