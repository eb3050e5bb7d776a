"""Gives each group of episodes a process, which also runs the rewards that read them.

Groups share processes. When one dies, its groups are played again, each in a process of its own
that takes one request at a time, so that only the episode that kills it fails.

An environment is used again in its own process. Before one process makes another environment, any
other closes one that it can spare, so that there are never more than there were episodes at once.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from cohort._episodes.host import Host, LostError
from cohort._episodes.messages import Close, Described, Ending, Key, Play, Release, Score, Setup
from cohort._rewards.messages import Failure, Group, Scores
from cohort._rewards.process import LOAD_TIMEOUT, Process

# Another process is started once each has so many groups.
_GROUPS_TO_GROW = 4


@dataclass
class _Group:
    host: asyncio.Task[Host]
    episodes: int = 0


class EpisodePool:
    def __init__(
        self, setup: Setup, processes: int, timeout: float, report: Callable[[Failure], None]
    ) -> None:
        self._setup = setup
        self._limit = processes
        self._timeout = timeout
        self._report = report
        self._hosts: set[Host] = set()
        self._groups: dict[int, _Group] = {}
        self._growing = asyncio.Lock()
        self._own_processes = asyncio.Semaphore(processes)
        self._tasks: set[asyncio.Task[Any]] = set()
        self.loaded: Described | None = None

    @property
    def size(self) -> int:
        return len(self._hosts)

    async def start(self) -> Failure | None:
        host = await self._load(one_by_one=False)
        return host if isinstance(host, Failure) else None

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(host.close() for host in self._hosts))

    def enter(self, key: Key, again: bool) -> None:
        if key[0] not in self._groups:
            self._groups[key[0]] = _Group(
                self._spawn(self._own_host() if again else self._shared_host())
            )
        self._groups[key[0]].episodes += 1

    async def leave(self, key: Key) -> None:
        await asyncio.shield(self._spawn(self._leave(key)))

    async def play(self, key: Key, request: bytes, is_first: bool) -> bytes | Failure:
        host = await asyncio.shield(self._groups[key[0]].host)
        if is_first and self._setup.environment:
            await self._make_room(host)
        reply: bytes | Failure = await host.ask(Play(key, request), self._timeout)
        if isinstance(reply, Failure):
            self._report(reply)
        return reply

    async def score(self, reward: str, group_id: int, group: Group) -> Scores:
        """If the process is lost, the episodes' streams will say so."""
        reply: Scores | Failure = Failure("crash", "the environments are gone")
        with contextlib.suppress(LostError, KeyError):
            host = await asyncio.shield(self._groups[group_id].host)
            reply = await host.ask(
                Score(reward, group_id, group), self._setup.reward_timeouts[reward]
            )
        scores = Scores([reply] * len(group.completions)) if isinstance(reply, Failure) else reply
        for value in scores.values:
            if isinstance(value, Failure):
                self._report(replace(value, summary=f"reward {reward}: {value.summary}"))
        return scores

    async def _make_room(self, host: Host) -> None:
        if host.spare > 0:
            host.spare -= 1
            return
        await asyncio.gather(*(other.close() for other in self._hosts if other.has_ended))
        if other := next((h for h in self._hosts if h.spare > 0 and not h.has_ended), None):
            other.spare -= 1
            if other is not host:
                with contextlib.suppress(asyncio.TimeoutError):
                    await other.exchange(Release(), self._timeout)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _load(self, one_by_one: bool) -> Host | Failure:
        try:
            process = Process("cohort._episodes.child")
        except OSError as error:
            return Failure("crash", f"no process could be started: {error.strerror}")
        reply: Failure | Described | None = None
        try:
            reply = await process.ask(replace(self._setup, describes=not self.loaded), LOAD_TIMEOUT)
        finally:
            if not isinstance(reply, Described):
                await process.close()
        if isinstance(reply, Failure):
            if self.loaded:
                self._report(
                    replace(reply, summary=f"a new process failed to load: {reply.summary}")
                )
            return reply
        host = Host(process, one_by_one)
        if not self.loaded:
            self.loaded = reply
            host.spare = 1  # The one that was described.
        self._hosts.add(host)
        return host

    def _shared(self) -> list[Host]:
        return [host for host in self._hosts if not host.retired and not host.one_by_one]

    async def _grow(self) -> None:
        async with self._growing:
            hosts = self._shared()
            if len(hosts) < self._limit and all(host.groups >= _GROUPS_TO_GROW for host in hosts):
                await self._load(one_by_one=False)

    async def _shared_host(self) -> Host:
        if not self._shared():
            await self._grow()
        if not self._shared():
            raise LostError("no process loads")
        host = min(self._shared(), key=lambda host: (host.groups, -host.spare))
        host.groups += 1
        if host.groups > _GROUPS_TO_GROW and not self._growing.locked():
            self._spawn(self._grow())
        return host

    async def _own_host(self) -> Host:
        await self._own_processes.acquire()
        host = await self._load(one_by_one=True)
        if isinstance(host, Failure):
            self._own_processes.release()
            raise LostError(host.summary)
        host.groups = 1
        return host

    async def _leave(self, key: Key) -> None:
        group = self._groups[key[0]]
        group.episodes -= 1
        is_last = group.episodes == 0
        if is_last:
            del self._groups[key[0]]
        try:
            host = await group.host
        except LostError:
            return
        ending = Ending.STILL_RUNNING
        with contextlib.suppress(asyncio.TimeoutError):
            ending = await host.exchange(Close(key), self._timeout)
        host.spare += ending is Ending.KEPT
        host.retired |= ending is Ending.STILL_RUNNING
        host.groups -= is_last
        for idle in [h for h in self._hosts if h.groups == 0 and (h.retired or h.one_by_one)]:
            await idle.close()
            if idle in self._hosts:
                self._hosts.remove(idle)
                if idle.one_by_one:
                    self._own_processes.release()
