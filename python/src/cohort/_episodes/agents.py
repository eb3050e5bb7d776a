"""Runs an agent, and passes its requests on to the worker that samples its episode."""

import asyncio
import hashlib
import inspect
import json
import queue
import threading
from typing import Any

from cohort._episodes.endpoint import ENDED, Endpoint, Reply
from cohort._episodes.environments import Function, reward_of, row_of
from cohort.v1.environment_pb2 import PlayRequest, PlayResponse

# Clients retry a few times. An agent that repeats a request more often wants another answer.
_MOST_RETRIES = 5


class AgentEpisode:
    environment = None

    def __init__(self, agent: Function, endpoint: Endpoint) -> None:
        self._agent = agent
        self._endpoint = endpoint
        self._base_url, self._key = endpoint.open(self._complete)
        # A request's JSON, the agent's exception, or None once it has returned.
        self._events: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self._one_at_a_time = threading.Lock()
        # Each request's reply and retries, by a digest, since each repeats the whole chat.
        self._record: dict[bytes, tuple[Reply, int]] = {}
        self.is_running = False
        self._returned: Any = None

    def play(self, request: PlayRequest) -> PlayResponse:
        if request.HasField("finish"):
            return reward_of(self._returned)
        if request.HasField("reset"):
            self.is_running = True
            row = row_of(request.reset, self._agent)
            threading.Thread(target=self._run, args=(row,), daemon=True).start()
        else:
            self._answers.put(Reply(**json.loads(request.answer_json)))
        event = self._events.get()
        if isinstance(event, BaseException):
            raise event
        return PlayResponse(request_json=event)

    def close(self) -> None:
        self._endpoint.close(self._base_url)
        self._answers.put(None)
        self._events.put(None)

    def _run(self, row: dict[str, Any]) -> None:
        async def settle(pending: Any) -> Any:
            return await pending

        failure = None
        try:
            value = self._agent(**row | {"base_url": self._base_url, "api_key": self._key})
            self._returned = asyncio.run(settle(value)) if inspect.isawaitable(value) else value
        except BaseException as error:
            failure = error
        self.is_running = False
        self._events.put(failure)

    def _complete(self, request: str) -> Reply:
        digest = hashlib.sha256(request.encode()).digest()
        with self._one_at_a_time:
            earlier, retries = self._record.get(digest, (ENDED, _MOST_RETRIES))
            if retries < _MOST_RETRIES:
                self._record[digest] = earlier, retries + 1
                return earlier
            self._events.put(request)
            reply = self._answers.get()
            if reply is None:
                self._answers.put(None)  # For the requests that wait behind this one.
                return ENDED
            if reply.status == 200:
                self._record[digest] = reply, 0
            return reply
