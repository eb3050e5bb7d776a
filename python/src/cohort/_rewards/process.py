"""A process that runs the user's code, as its server sees it."""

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
from typing import Any

from cohort._rewards.messages import HEADER, Failure, frame

# The user's code may load a model as it is imported.
LOAD_TIMEOUT = 600.0

# A new interpreter, because neither gRPC nor CUDA survives a fork.
_BOOTSTRAP = """import sys
sys.path[:] = [folder for folder in sys.path if folder]
import importlib, json
sys.path[:], module, descriptors = json.loads(sys.argv.pop())
importlib.import_module(module).main(*descriptors)
"""


class Process:
    def __init__(self, module: str) -> None:
        self._socket, theirs = socket.socketpair()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._writer: asyncio.StreamWriter | None = None
        self.left_unread = False  # Whether it ended before it had read the last message.
        descriptors = [theirs.fileno(), self._stacks.fileno()]
        with theirs:
            self._child = subprocess.Popen(
                [
                    sys.executable,
                    "-B",
                    "-u",
                    "-c",
                    _BOOTSTRAP,
                    json.dumps([sys.path, module, descriptors]),
                ],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=descriptors,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    async def ask(self, message: object, timeout: float) -> Any:
        """Returns the reply, or a Failure after killing a process that gives none."""
        try:
            return await asyncio.wait_for(self._exchange(message), timeout)
        except asyncio.TimeoutError:
            stacks = await self.stacks()
            await self._kill()
            return Failure("timeout", f"no result within {timeout:g} s", stacks)
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            # A socket that is closed with bytes unread is reset.
            self.left_unread |= isinstance(error, ConnectionError)
            return await self.explain_end()

    def send(self, message: object) -> None:
        """After the first ask."""
        assert self._writer is not None
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Any:
        (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        return pickle.loads(await self._reader.readexactly(size))

    async def stacks(self) -> str:
        """Where its threads are."""
        self._child.send_signal(signal.SIGUSR1)
        for _ in range(20):
            await asyncio.sleep(0.05)
            if self._read_stacks():
                break
        return self._read_stacks()

    async def explain_end(self) -> Failure:
        code = await self._kill()
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        return Failure("crash", f"its process ended with {how}", self._read_stacks())

    async def close(self) -> None:
        await self._kill()
        (self._writer or self._socket).close()
        self._stacks.close()

    async def _exchange(self, message: object) -> Any:
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self.left_unread = self._reader.at_eof()
        self.send(message)
        return await self.receive()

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
        if self._stacks.closed:
            return ""
        return os.pread(self._stacks.fileno(), 1 << 14, 0).decode(errors="replace")
