"""Runs tools and environments the way that TRL would."""

import functools
import inspect
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

from cohort._episodes.shared_loop import SharedLoop
from cohort._rewards.conventions import ConventionError, as_score, open_images
from cohort._rewards.messages import Failure
from cohort.v1.environment_pb2 import PlayRequest, PlayResponse

Function = Callable[..., Any]

# The first of these methods that needs no argument closes an environment.
_CLOSERS = ("_close", "close", "aclose")


def row_of(reset: PlayRequest.Reset, function: Function) -> dict[str, Any]:
    """The columns that the function takes."""
    row: dict[str, Any] = json.loads(reset.columns_json)
    if reset.images:
        images = open_images(list(reset.images))
        row |= {"images": images, "image": images[0]}
    parameters = inspect.signature(function).parameters
    # A spreadsheet's "Answer" also goes by the name that the function knows.
    for name, value in list(row.items()):
        row.setdefault(
            {known.lower(): known for known in parameters}.get(name.lower(), name), value
        )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return row
    return {name: value for name, value in row.items() if name in parameters}


def reward_of(value: Any) -> PlayResponse:
    reward = as_score(value)
    if isinstance(reward, Failure):
        raise ConventionError(reward.summary)
    return PlayResponse(reward=reward)


def _is_tool(environment: object, name: str) -> bool:
    if name in ("reset", "get_reward") or name.startswith("_"):
        return False
    # A property may fail before a reset.
    member = inspect.getattr_static(environment, name, None)
    if isinstance(member, property | functools.cached_property):
        return False
    method = getattr(environment, name, None)
    return inspect.ismethod(method) and (name not in _CLOSERS or bool(method.__doc__))


def tools_of(standalone: Sequence[Function], environment: object) -> dict[str, Function]:
    tools = [(tool.__name__, tool) for tool in standalone]
    tools += [(n, getattr(environment, n)) for n in dir(environment) if _is_tool(environment, n)]
    if len(dict(tools)) < len(tools):
        raise ConventionError(f"two tools have one name: {', '.join(name for name, _ in tools)}")
    return dict(tools)


def schemas_json(tools: Sequence[Function]) -> str:
    if not tools:
        return "[]"
    try:
        from transformers.utils import get_json_schema
    except ImportError:
        raise ConventionError("the schemas of tools need transformers in this Python") from None
    return json.dumps([get_json_schema(tool) for tool in tools])


def _needs_no_argument(function: Function) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def _text_block(text: str) -> PlayResponse.Block:
    return PlayResponse.Block(text=text.encode(errors="replace").decode())


def _block(part: dict[str, Any]) -> PlayResponse.Block:
    if part["type"] == "text":
        return _text_block(str(part["text"]))
    if isinstance(part["image"], bytes):
        return PlayResponse.Block(image=part["image"])
    if not hasattr(part["image"], "save"):
        raise ConventionError("an image block must hold a PIL image, or the bytes of an image file")
    file = io.BytesIO()
    part["image"].save(file, "PNG", compress_level=1)
    return PlayResponse.Block(image=file.getvalue())


def _result(value: Any) -> PlayResponse.Result:
    if isinstance(value, BaseException):
        return PlayResponse.Result(content=[_text_block(str({"error": str(value)}))], failed=True)

    def is_block(part: Any) -> bool:
        return (
            isinstance(part, dict)
            and part.get("type") in ("text", "image")
            and part["type"] in part
        )

    if isinstance(value, list) and value and all(map(is_block, value)):
        return PlayResponse.Result(content=map(_block, value))
    return PlayResponse.Result(content=[_text_block(str(value))])


class EnvironmentPlayer:
    """Plays one episode after another. One thread makes it, and all calls of its plain methods."""

    def __init__(
        self, tools: Sequence[Function], factory: Function | None, loop: SharedLoop
    ) -> None:
        self.environment = factory() if factory else None
        self._shape_row = getattr(factory, "shape_row", dict)  # A trainer's factory has one.
        self.tools = tools_of(tools, self.environment)
        self._loop = loop

    def play(self, request: PlayRequest) -> PlayResponse:
        if request.HasField("calls"):
            values = self._loop.settle([self._begin(call) for call in request.calls.calls])
            return PlayResponse(results=map(_result, values))
        if request.HasField("finish"):
            get_reward = getattr(self.environment, "get_reward", lambda: None)
            return reward_of(self._loop.result(get_reward()))
        if self.environment is None:
            return PlayResponse()
        reset = self.environment.reset
        observation = self._loop.result(reset(**self._shape_row(row_of(request.reset, reset))))
        return PlayResponse(results=[] if observation is None else [_result(observation)])

    def close(self) -> None:
        environment, self.environment, self.tools = self.environment, None, {}
        for name in _CLOSERS:
            closer = getattr(environment, name, None)
            if callable(closer) and _needs_no_argument(closer):
                self._loop.result(closer())
                return

    def _begin(self, call: PlayRequest.Call) -> Any:
        if call.name not in self.tools:
            return ValueError(f"Tool {call.name} not found.")
        try:
            return self.tools[call.name](**json.loads(call.arguments_json))
        except (Exception, SystemExit) as error:
            return error
