"""Between OpenAI's chat completions and the messages that chat templates take."""

import contextlib
import json
import time
from typing import Any

Json = dict[str, Any]


class RefusedError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "code": code}}


def _to_call(call: Json) -> Json:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = json.loads(arguments)
    return {
        "type": "function",
        "function": {"name": call["function"]["name"], "arguments": arguments},
    }


def _to_part(part: Json) -> Json:
    if part["type"] != "image_url":
        return {"type": "text", "text": part["text"]}
    url = part["image_url"]
    return {"type": "image", "image": url if isinstance(url, str) else url["url"]}


def _to_message(given: Json) -> Json:
    content = given.get("content") or ""
    message = {
        "role": "system" if given["role"] == "developer" else given["role"],
        "content": content if isinstance(content, str) else [*map(_to_part, content)],
    }
    if given.get("tool_calls"):
        message["tool_calls"] = [*map(_to_call, given["tool_calls"])]
    return message | {k: given[k] for k in ("name", "reasoning_content") if given.get(k)}


def to_request(body: Any) -> Json:
    """What the worker needs of a request. The job's sampling settings replace the request's."""
    try:
        stop = body.get("stop") or []
        request: Json = {
            "messages": [*map(_to_message, body["messages"])],
            "tools": [dict(tool) for tool in body.get("tools") or []],
            "stop": [str(text) for text in ([stop] if isinstance(stop, str) else stop) if text],
            "max_tokens": min(
                int(body.get("max_completion_tokens") or body.get("max_tokens") or 0), 1 << 30
            ),
        }
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise RefusedError(
            400, "invalid_request", f"this is no chat completion request: {error!r}"
        ) from None
    if not request["messages"] or (body.get("n") or 1) != 1 or len(request["stop"]) > 16:
        raise RefusedError(400, "invalid_request", "give messages, an n of 1, and at most 16 stops")
    return request


def to_completion(answer: Json, turn: int, model: str) -> Json:
    message = {**answer["message"], "refusal": None}
    if calls := message.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {
                "id": f"call_{turn}_{index}",
                "type": "function",
                "function": {
                    "name": call["function"]["name"],
                    "arguments": json.dumps(call["function"]["arguments"]),
                },
            }
            for index, call in enumerate(calls)
        ]
    usage = {name: answer[name] for name in ("prompt_tokens", "completion_tokens")}
    return {
        "id": f"chatcmpl-{turn}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {
                "index": 0,
                "message": message,
                "finish_reason": answer["finish_reason"],
                "logprobs": None,
            }
        ],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def to_events(completion: Json, with_usage: bool) -> bytes:
    """Server-sent events. A turn is parsed only once it has ended, so one chunk holds all of it."""
    choice = completion["choices"][0]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": i} for i, call in enumerate(delta["tool_calls"])]
    chunk = completion | {"object": "chat.completion.chunk", "usage": None}
    chunks = [
        chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if with_usage:
        chunks.append(chunk | {"choices": [], "usage": completion["usage"]})
    return "".join(f"data: {line}\n\n" for line in [*map(json.dumps, chunks), "[DONE]"]).encode()
