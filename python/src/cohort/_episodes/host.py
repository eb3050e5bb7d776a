"""A process that holds episodes, as the server sees it."""

import asyncio
import contextlib
import itertools
from typing import Any

from cohort._episodes.messages import Ping, Play, Release, Score
from cohort._rewards.messages import Failure
from cohort._rewards.process import Process

# A process that does not answer a ping in this time is stuck as a whole.
_PING_SECONDS = 3.0
# A request whose event loop was blocked for this share of its time may have waited for another.
_BLOCKED_SHARE = 0.05
# The learner gives the server five seconds to end.
_RELEASE_SECONDS = 3.0


class LostError(Exception):
    """The process has ended, for all that is known through no fault of the request's."""


class Host:
    """With `one_by_one`, it takes one request at a time, so a crash is known to be that one's."""

    def __init__(self, process: Process, one_by_one: bool) -> None:
        self.groups = 0
        self.spare = 0  # Environments that wait for an episode.
        self.retired = False  # It gets no new group, and ends with its last.
        self.one_by_one = one_by_one
        self._process = process
        self._turn = asyncio.Lock()
        self._scoring = asyncio.Lock()
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._ended: Failure | None = None
        self._answers = True
        self._closing: asyncio.Task[None] | None = None
        self._reader = asyncio.create_task(self._read())

    @property
    def has_ended(self) -> bool:
        return self._ended is not None

    async def ask(self, message: object, timeout: float) -> Any:
        """Returns the reply or a Failure. The time limit starts once the process takes it up."""
        lock = (
            self._turn if self.one_by_one else self._scoring if isinstance(message, Score) else None
        )
        async with lock or contextlib.AsyncExitStack():
            if self._ended:
                raise LostError(self._ended.summary)
            try:
                reply = await self.exchange(message, timeout)
            except asyncio.TimeoutError:
                reply = await self._give_up(message, timeout)
            if self._ended and reply is self._ended and not self.one_by_one:
                raise LostError(self._ended.summary)
            return reply

    async def exchange(self, message: object, timeout: float) -> Any:
        return self._ended or await self._request(message, timeout)

    async def close(self) -> None:
        self._end(Failure("crash", "its process was stopped"))
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _request(self, message: object, timeout: float) -> Any:
        number = next(self._numbers)
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            self._process.send((number, message))
            return await asyncio.wait_for(reply, timeout)
        finally:
            del self._waiting[number]

    async def _close(self) -> None:
        if self._answers:
            with contextlib.suppress(asyncio.TimeoutError):
                await self._request(Release(everything=True), _RELEASE_SECONDS)
        self._reader.cancel()
        await self._process.close()

    async def _give_up(self, message: object, timeout: float) -> Failure:
        """A thread cannot be stopped, so the process goes once its other episodes have ended.

        It goes at once if the request may have waited for another: rewards share one thread, and
        async functions one loop.
        """
        self.retired = True
        failure = Failure(
            "timeout", f"no result within {timeout:g} s", await self._process.stacks()
        )
        if isinstance(message, Play):
            try:
                blocked = await self.exchange(Ping(message.key), _PING_SECONDS)
                if not self._ended and blocked < _BLOCKED_SHARE * timeout:
                    return failure
            except asyncio.TimeoutError:
                self._answers = False
        self._end(failure)
        await self.close()
        return self._ended or failure

    def _end(self, failure: Failure) -> None:
        self.retired = True
        if self._ended:
            return
        self._ended = failure
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_result(self._ended)

    async def _read(self) -> None:
        try:
            while True:
                number, value = await self._process.receive()
                if number in self._waiting and not self._waiting[number].done():
                    self._waiting[number].set_result(value)
        except (asyncio.IncompleteReadError, ConnectionError):
            self.retired = True
            self._answers = False
            self._end(await self._process.explain_end())
