"""Turns a job file, or the same settings as a mapping, into a JobSpec. The service validates it."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from google.protobuf import json_format

from cohort.v1.job_pb2 import JobSpec

_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Unquoted(str):
    """A scalar whose type its field decides, so that 2e-5 is a number and 007 can stay text."""

    def guess(self) -> bool | float | str:
        if self.lower() in _BOOLS:
            return _BOOLS[self.lower()]
        try:
            number = float(self)
        except ValueError:
            return str(self)
        return number if abs(number) < float("inf") else str(self)


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return node


def _construct_scalar(loader: _Loader, node: Any) -> str:
    return str(node.value) if node.style else _Unquoted(node.value)


for _tag in ("bool", "int", "float", "timestamp", "str"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _construct_scalar)


def _untyped(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _untyped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_untyped(item) for item in value]
    return value.guess() if isinstance(value, _Unquoted) else value


def _bind_value(value: Any, field: Any, path: str) -> Any:
    if field.message_type is not None:
        if not isinstance(value, Mapping):
            raise ValueError(f"{path} must be a mapping")
        if field.message_type.full_name == "google.protobuf.Struct":
            return _untyped(value)
        return _bind(value, field.message_type, f"{path}.")
    if field.type == field.TYPE_STRING:
        return str(value) if isinstance(value, _Unquoted | os.PathLike) else value
    if isinstance(value, _Unquoted) and value.isdecimal():
        return int(value)  # A seed may have more digits than a float holds.
    return _untyped(value)


def _bind(settings: Mapping[str, Any], message: Any, prefix: str) -> dict[str, Any]:
    bound = {}
    for key, value in settings.items():
        field = message.fields_by_name.get(str(key))
        if field is None:
            nearest = difflib.get_close_matches(str(key), list(message.fields_by_name), 1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise ValueError(f"{prefix}{key} is not a setting.{hint}")
        if value is None or (value == "None" and field.type != field.TYPE_STRING):
            continue
        # Newer releases of protobuf have only the first of these, and older ones only the second.
        repeated = field.is_repeated if hasattr(field, "is_repeated") else field.label == 3
        if repeated:
            items = value if isinstance(value, list | tuple) else [value]
            bound[field.name] = [_bind_value(item, field, prefix + key) for item in items]
        else:
            bound[field.name] = _bind_value(value, field, prefix + key)
    return bound


def _merge(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(settings)
    for key, value in overrides.items():
        both_nest = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge(merged[key], value) if both_nest else value
    return merged


def _read(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file:
        try:
            settings = yaml.load(file, _Loader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None
    if not isinstance(settings, Mapping):
        raise ValueError(f"{path} is not a job. A job has lines of the form `key: value`.")
    return settings


def to_spec(
    job: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
) -> JobSpec:
    settings = _merge(job if isinstance(job, Mapping) else _read(Path(job)), overrides)
    try:
        return json_format.ParseDict(_bind(settings, JobSpec.DESCRIPTOR, ""), JobSpec())
    except json_format.ParseError as error:
        raise ValueError(str(error)) from None
