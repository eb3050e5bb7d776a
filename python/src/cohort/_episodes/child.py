"""The main program of a process that holds episodes, each on a thread of its own."""

import queue
import threading
from dataclasses import replace
from typing import Any

from cohort._episodes.agents import AgentEpisode
from cohort._episodes.endpoint import Endpoint
from cohort._episodes.environments import EnvironmentEpisode, SharedLoop, schemas_json, tools_of
from cohort._episodes.messages import Close, Described, Key, Play, Score, Setup
from cohort._rewards.child import Channel
from cohort._rewards.conventions import ConventionError, RewardFunction
from cohort._rewards.loading import describe, describe_loading, digest, load
from cohort._rewards.messages import Failure, Group, Scores, Target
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
            self.described = (
                self._describe(setup) if setup.describes else Described([], False, False)
            )
        except BaseException as error:
            raise _LoadError(error, target) from None

    def _describe(self, setup: Setup) -> Described:
        sample = self.factory() if self.factory else None
        if self.factory and not callable(getattr(sample, "reset", None)):
            raise ConventionError("an environment needs a method reset(**row)")
        return Described(
            needs=[],
            takes_images=False,
            needs_images=False,
            code="".join(map(digest, [self.main, *setup.tools])),
            tools_json=schemas_json([*tools_of(self.tools, sample).values()]),
            has_reward=self.agent is not None or hasattr(sample, "get_reward"),
            rewards={
                name: replace(
                    reward.describe(has_environments=True), code=digest(setup.rewards[name])
                )
                for name, reward in self.rewards.items()
            },
        )


class _Episodes:
    def __init__(self, channel: Channel, setup: Setup, code: _Code) -> None:
        self._channel = channel
        self._setup = setup
        self._code = code
        self._endpoint = Endpoint() if code.agent else None
        self._loop = SharedLoop()
        self._inboxes: dict[Key, queue.SimpleQueue[tuple[int, bytes] | None]] = {}
        self._episodes: dict[Key, AgentEpisode | EnvironmentEpisode] = {}
        self._scores: queue.SimpleQueue[tuple[int, Score]] = queue.SimpleQueue()

    def serve(self) -> None:
        threading.Thread(target=self._receive, daemon=True).start()
        # Rewards get the main thread, where they can use signals for time limits of their own.
        while True:
            number, asked = self._scores.get()
            self._channel.send((number, self._score(asked, asked.group)))

    def _receive(self) -> None:
        while True:
            pair: Any = self._channel.receive()
            number, message = pair
            if isinstance(message, Play):
                if message.key not in self._inboxes:
                    inbox = self._inboxes[message.key] = queue.SimpleQueue()
                    threading.Thread(
                        target=self._play, args=(message.key, inbox), daemon=True
                    ).start()
                self._inboxes[message.key].put((number, message.request))
            elif isinstance(message, Score):
                self._scores.put((number, message))
            else:
                self._channel.send(
                    (number, isinstance(message, Close) and self._close(message.key))
                )

    def _close(self, key: Key) -> bool:
        if inbox := self._inboxes.pop(key, None):
            inbox.put(None)
        return key in self._episodes and self._episodes[key].close()

    def _begin(self) -> AgentEpisode | EnvironmentEpisode:
        if self._code.agent and self._endpoint:
            return AgentEpisode(self._code.agent, self._endpoint)
        return EnvironmentEpisode(self._code.tools, self._code.factory, self._loop)

    def _play(self, key: Key, inbox: "queue.SimpleQueue[tuple[int, bytes] | None]") -> None:
        while pair := inbox.get():
            number, request = pair
            reply: bytes | Failure
            try:
                if key not in self._episodes:
                    self._episodes[key] = self._begin()
                reply = (
                    self._episodes[key].play(PlayRequest.FromString(request)).SerializeToString()
                )
            except BaseException as error:
                reply = describe(error, self._code.main)
            self._channel.send((number, reply))
        if episode := self._episodes.pop(key, None):
            episode.close()

    def _score(self, asked: Score, group: Group) -> Scores:
        """If the group fails, tries each completion alone, so that one cannot spoil the rest."""
        try:
            episodes = [self._episodes[asked.group_id, c.sample] for c in group.completions]
            return self._code.rewards[asked.reward](group, [e.environment for e in episodes])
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
        code = _Code(setup)
    except _LoadError as error:
        channel.send(error.failure)
        return
    episodes = _Episodes(channel, setup, code)
    channel.send(code.described)
    episodes.serve()
