"""The main program of a process that holds episodes, each on a thread of its own."""

import functools
import queue
import sys
import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from cohort._episodes.agents import AgentEpisode
from cohort._episodes.endpoint import Endpoint
from cohort._episodes.environments import EnvironmentPlayer, schemas_json
from cohort._episodes.messages import (
    Close,
    Described,
    Ending,
    Key,
    Ping,
    Play,
    Release,
    Score,
    Setup,
)
from cohort._episodes.seats import Player, Seat, close_seats
from cohort._episodes.shared_loop import SharedLoop
from cohort._rewards.child import Channel
from cohort._rewards.conventions import ConventionError, RewardFunction
from cohort._rewards.loading import describe, describe_loading, digest, load
from cohort._rewards.messages import Group, Scores, Target
from cohort.v1.environment_pb2 import PlayRequest


class _LoadError(Exception):
    def __init__(self, error: BaseException, target: Target) -> None:
        failure = describe_loading(error, target)
        self.failure = replace(failure, summary=f"{target.source}:{target.name}: {failure.summary}")


class _Code:
    """The user's, loaded."""

    def __init__(self, setup: Setup) -> None:
        self.main = target = setup.agent or setup.environment or setup.tools[0]
        self.tools, self.rewards = [], {}
        try:
            for target in setup.tools:
                self.tools.append(load(target))
            for name, target in setup.rewards.items():
                self.rewards[name] = RewardFunction(load(target))
            target = self.main
            self.agent = load(setup.agent) if setup.agent else None
            self.factory = load(setup.environment) if setup.environment else None
        except BaseException as error:
            raise _LoadError(error, target) from None


class _Episodes:
    def __init__(self, channel: Channel, setup: Setup, code: _Code) -> None:
        self._channel = channel
        self._setup = setup
        self._code = code
        self._endpoint = Endpoint() if code.agent else None
        self._loop = SharedLoop()
        self._seats: dict[Key, Seat] = {}
        self._free: list[Seat] = []
        self._blocked_before: dict[Key, float] = {}  # The loop, before the last request.
        self._scores: queue.SimpleQueue[tuple[int, Score]] = queue.SimpleQueue()

    def describe(self) -> Described:
        """The environment that it makes goes on to play."""
        described = Described([], False, False, has_reward=True)
        try:
            if not self._code.agent:
                self._free.append(Seat(self._make_player))
                described = self._free[0].run(self._describe_player).result()
            return replace(
                described,
                code="".join(map(digest, [self._code.main, *self._setup.tools])),
                rewards={
                    name: replace(
                        reward.describe(has_environments=True),
                        code=digest(self._setup.rewards[name]),
                    )
                    for name, reward in self._code.rewards.items()
                },
            )
        except BaseException as error:
            close_seats(self._free)
            raise _LoadError(error, self._code.main) from None

    def serve(self) -> None:
        threading.Thread(target=self._receive, daemon=True).start()
        # Rewards get the main thread, where they can use signals for time limits of their own.
        while True:
            number, asked = self._scores.get()
            self._channel.send((number, self._score(asked, asked.group)))

    def _describe_player(self, player: Player) -> Described:
        assert isinstance(player, EnvironmentPlayer)
        if self._code.factory and not callable(getattr(player.environment, "reset", None)):
            raise ConventionError("an environment needs a method reset(**row)")
        tools_json = schemas_json([*player.tools.values()])
        has_reward = hasattr(player.environment, "get_reward")
        return Described([], False, False, tools_json=tools_json, has_reward=has_reward)

    def _make_player(self) -> Player:
        if self._code.agent and self._endpoint:
            return AgentEpisode(self._code.agent, self._endpoint)
        return EnvironmentPlayer(self._code.tools, self._code.factory, self._loop)

    def _receive(self) -> None:
        while True:
            pair: Any = self._channel.receive()
            number, message = pair
            if isinstance(message, Play):
                self._play(number, message)
            elif isinstance(message, Score):
                self._scores.put((number, message))
            elif isinstance(message, Close):
                self._close(number, message.key)
            elif isinstance(message, Release):
                seats = self._free if message.everything else self._free[:1]
                self._free = self._free[len(seats) :]
                if message.everything:
                    seats, self._seats = [*seats, *self._seats.values()], {}
                self._dismiss(seats, number, None)
            elif isinstance(message, Ping):
                blocked = self._loop.blocked_seconds()
                self._channel.send((number, blocked - self._blocked_before.get(message.key, 0)))

    def _play(self, number: int, play: Play) -> None:
        if play.key not in self._seats:
            self._seats[play.key] = self._free.pop() if self._free else Seat(self._make_player)
        self._blocked_before[play.key] = self._loop.blocked_seconds()
        request = PlayRequest.FromString(play.request)
        played = self._seats[play.key].run(lambda player: player.play(request).SerializeToString())
        played.add_done_callback(functools.partial(self._reply, number))

    def _reply(self, number: int, played: Future[bytes]) -> None:
        error = played.exception()
        self._channel.send((number, describe(error, self._code.main) if error else played.result()))

    def _close(self, number: int, key: Key) -> None:
        self._blocked_before.pop(key, None)
        seat = self._seats.pop(key, None)
        if seat is None:
            self._channel.send((number, Ending.GONE))
        elif self._code.agent:
            runs = seat.is_busy or (
                isinstance(seat.player, AgentEpisode) and seat.player.is_running
            )
            seat.close()
            self._channel.send((number, Ending.STILL_RUNNING if runs else Ending.GONE))
        elif seat.is_busy or seat.has_failed:
            self._dismiss([seat], number, Ending.STILL_RUNNING if seat.is_busy else Ending.GONE)
        else:
            self._free.append(seat)
            self._channel.send((number, Ending.KEPT))

    def _dismiss(self, seats: list[Seat], number: int, reply: Ending | None) -> None:
        def close() -> None:
            for summary in {describe(e, self._code.main).summary for e in close_seats(seats)}:
                print(f"Closing an environment failed: {summary}", file=sys.stderr)
            self._channel.send((number, reply))

        threading.Thread(target=close, daemon=True).start()

    def _score(self, asked: Score, group: Group) -> Scores:
        """If the group fails, tries each completion alone, so that one cannot spoil the rest."""
        try:
            players = [self._seats[asked.group_id, c.sample].player for c in group.completions]
            return self._code.rewards[asked.reward](group, [p and p.environment for p in players])
        except BaseException as error:
            if len(group.completions) == 1:
                return Scores([describe(error, self._setup.rewards[asked.reward])])
        return Scores.joined(
            self._score(asked, replace(group, completions=[one])) for one in group.completions
        )


def main(channel_fd: int, stacks_fd: int) -> None:
    channel = Channel(channel_fd, stacks_fd)
    setup = channel.receive()
    assert isinstance(setup, Setup)
    try:
        episodes = _Episodes(channel, setup, _Code(setup))
        described = episodes.describe() if setup.describes else Described([], False, False)
    except _LoadError as error:
        channel.send(error.failure)
        return
    channel.send(described)
    episodes.serve()
