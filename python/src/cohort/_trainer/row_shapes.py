"""Gives a script's rewards and environments their columns as the script's own dataset has them.

A job leaves out the null fields of a struct, and joins a message's parts if all are text.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any


def _shape_of(feature: Any) -> Any:
    """A dict for a struct, a list of one shape for a list, and otherwise None."""
    if isinstance(feature, Mapping):
        return {name: _shape_of(field) for name, field in feature.items()}
    if isinstance(feature, list):
        return [_shape_of(feature[0])]
    return [_shape_of(feature.feature)] if hasattr(feature, "feature") else None


def _with_nulls(value: Any, shape: Any) -> Any:
    if isinstance(shape, dict) and isinstance(value, dict):
        return {name: _with_nulls(value.get(name), shape[name]) for name in shape} | {
            name: field for name, field in value.items() if name not in shape
        }
    if isinstance(shape, list) and isinstance(value, list):
        return [_with_nulls(item, shape[0]) for item in value]
    return value


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def _has_parts(shapes: Mapping[str, Any]) -> bool:
    (message,) = shape if isinstance(shape := shapes.get("prompt"), list) else [None]
    return isinstance(message, dict) and isinstance(message.get("content"), list)


class ShapedFactory:
    """Makes environments. A row goes through `shape_row` on its way to their `reset`."""

    def __init__(self, factory: Callable[[], Any], features: Mapping[str, Any]) -> None:
        self._factory = factory
        self._shapes = _shape_of(features)

    def __call__(self) -> Any:
        return self._factory()

    def shape_row(self, row: dict[str, Any]) -> dict[str, Any]:
        if _has_parts(self._shapes) and "prompt" in row:
            row = row | {"prompt": list(map(_with_parts, row["prompt"]))}
        return {name: _with_nulls(value, self._shapes.get(name)) for name, value in row.items()}


class ShapedReward:
    """`features` are those of a datasets.Dataset."""

    def __init__(self, function: Callable[..., Any], features: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())  # Its parameters select its columns.
        self._function = function
        self._shapes = _shape_of(features)

    def __call__(self, **arguments: Any) -> Any:
        for name in arguments.keys() & self._shapes.keys():
            arguments[name] = _with_nulls(arguments[name], [self._shapes[name]])
        if _has_parts(self._shapes) and "prompts" in arguments:
            arguments["prompts"] = [list(map(_with_parts, one)) for one in arguments["prompts"]]
        return self._function(**arguments)
