"""The event loop of a process's tools and environments."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_BEAT_SECONDS = 0.05
# Threads start as they are needed. With few, calls that hang in `to_thread` would hold up the rest.
_MOST_THREADS = 1 << 14


class SharedLoop:
    """One loop for the life of the process, since async clients bind to the first that they see."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
        self._lateness = 0.0, time.monotonic()  # Up to the last beat, and when the next is due.
        self._loop.call_soon(self._beat)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def blocked_seconds(self) -> float:
        """How long, in all, code has kept the loop from running."""
        earlier, due = self._lateness
        return earlier + max(0.0, time.monotonic() - due - _BEAT_SECONDS)

    def settle(self, values: list[Any]) -> list[Any]:
        """Awaits, all at once, those that are awaitable. Exceptions become values."""

        async def settle_one(value: Awaitable[Any] | Any) -> Any:
            try:
                return await value if inspect.isawaitable(value) else value
            except (Exception, SystemExit) as error:
                return error

        async def settle_all() -> list[Any]:
            return await asyncio.gather(*map(settle_one, values))

        if not any(map(inspect.isawaitable, values)):
            return values
        return asyncio.run_coroutine_threadsafe(settle_all(), self._loop).result()

    def result(self, value: Any) -> Any:
        (settled,) = self.settle([value])
        if isinstance(settled, BaseException):
            raise settled
        return settled

    def _beat(self) -> None:
        self._lateness = self.blocked_seconds(), time.monotonic() + _BEAT_SECONDS
        self._loop.call_later(_BEAT_SECONDS, self._beat)
