"""Runs an agent, and passes its requests on to the worker that samples its episode."""

import asyncio
import inspect
import json
import queue
import threading
from typing import Any

from cohort._episodes.endpoint import Endpoint
from cohort._episodes.environments import Function, reward_of, row_of
from cohort._episodes.openai_format import Json, RefusedError, to_completion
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
        self._answers: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        self._one_at_a_time = threading.Lock()
        self._record: dict[str, tuple[Json, int]] = {}  # Each request's completion and retries.
        self._turns = 0
        self._running = False
        self._returned: Any = None

    def play(self, request: PlayRequest) -> PlayResponse:
        if request.HasField("finish"):
            return reward_of(self._returned)
        if request.HasField("reset"):
            self._running = True
            row = row_of(request.reset, self._agent)
            threading.Thread(target=self._run, args=(row,), daemon=True).start()
        else:
            self._answers.put(json.loads(request.answer_json))
        event = self._events.get()
        if isinstance(event, BaseException):
            raise event
        return PlayResponse(request_json=event)

    def close(self) -> bool:
        """Returns whether the agent still runs."""
        self._endpoint.close(self._base_url)
        self._answers.put(None)
        self._events.put(None)
        return self._running

    def _run(self, row: dict[str, Any]) -> None:
        async def settle(pending: Any) -> Any:
            return await pending

        failure = None
        try:
            value = self._agent(**row | {"base_url": self._base_url, "api_key": self._key})
            self._returned = asyncio.run(settle(value)) if inspect.isawaitable(value) else value
        except BaseException as error:
            failure = error
        self._running = False
        self._events.put(failure)

    def _complete(self, request: Json, model: str) -> Json:
        text = json.dumps(request, ensure_ascii=False).encode(errors="replace").decode()
        with self._one_at_a_time:
            completion, retries = self._record.get(text, ({}, _MOST_RETRIES))
            if retries < _MOST_RETRIES:
                self._record[text] = completion, retries + 1
                return completion
            self._events.put(text)
            answer = self._answers.get()
            if answer is None:
                self._answers.put(None)  # For the requests that wait behind this one.
                raise RefusedError(401, "invalid_api_key", "the episode has ended")
            if "refusal" in answer:
                raise RefusedError(400, answer["code"], answer["refusal"])
            self._turns += 1
            self._record[text] = to_completion(answer, self._turns, model), 0
            return self._record[text][0]
