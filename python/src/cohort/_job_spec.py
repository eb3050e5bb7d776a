"""Turns a mapping of settings into a JobSpec. The service validates it."""

import difflib
import os
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format

from cohort.v1.job_pb2 import JobSpec


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _bind_value(value: Any, field: Any, path: str) -> Any:
    if field.message_type is None:
        return _plain(value)
    if not isinstance(value, Mapping):
        raise ValueError(f"{path} must be a mapping")
    if field.message_type.full_name == "google.protobuf.Struct":
        return _plain(value)
    return _bind(value, field.message_type, f"{path}.")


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


def to_spec(job: Mapping[str, Any], overrides: Mapping[str, Any]) -> JobSpec:
    settings = _merge(job, overrides)
    try:
        return json_format.ParseDict(_bind(settings, JobSpec.DESCRIPTOR, ""), JobSpec())
    except json_format.ParseError as error:
        raise ValueError(str(error)) from None
