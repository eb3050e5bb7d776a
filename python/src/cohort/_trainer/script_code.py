"""Copies a script's rewards, tools and environments for the processes that run them."""

import collections
import functools
import io
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from cohort._trainer.inputs import Inputs
from cohort._trainer.references import CACHED, fingerprint, parts

# A resumed job knows the code by this text, so it holds nothing that varies between runs.
_LOADER = """\
# The code's fingerprint is {fingerprint}.
import pickle, sys
from pathlib import Path

with Path(__file__).with_suffix(".pickle").open("rb") as file:
    sys.path[:0] = pickle.load(file)
    globals().update(pickle.load(file))
"""


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A cached function would be copied by its name, which only the script knows."""
        if type(value) is CACHED:
            cached: Any = value
            if cached.__module__ == "__main__" or "<locals>" in cached.__qualname__:
                return _cached, (cached.__wrapped__, cached.cache_parameters())
        return super().reducer_override(value)


def _pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _can_be_copied(value: Any) -> bool:
    try:
        return bool(_pickled(value))
    except Exception:
        return False


def _explain(objects: Mapping[str, Any], error: Exception) -> str:
    """Names the innermost thing that cannot be copied."""
    cause, seen = "one of them", {}
    waiting = collections.deque(
        (owner, owner, value)
        for value in objects.values()
        for owner in [getattr(value, "__name__", type(value).__name__)]
        if not _can_be_copied(value)
    )
    while waiting:
        owner, name, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        inside = [part for part in parts(name, value) if not _can_be_copied(part[1])]
        if not inside:
            cause = f"`{name}`, the {type(value).__name__} that {owner} refers to,"
            break
        waiting += ((owner, *part) for part in inside)
    return (
        f"rewards, tools and environments run in other processes, but {cause} cannot be copied"
        f" there ({error}). Make it inside a function under @functools.cache, or"
        " move the code to a module."
    )


def write(inputs: Inputs, objects: Mapping[str, Any], wrappers: Mapping[str, Any]) -> Path:
    """A Python file that has the objects under their names. They share their globals.

    An entry of `wrappers` holds the object of that name, and takes its place.
    """
    try:
        pickled = _pickled({**objects, **wrappers})
    except Exception as error:
        raise ValueError(_explain(objects, error)) from error
    search_path = pickle.dumps([os.path.abspath(folder) for folder in sys.path])

    def write_files(folder: Path) -> None:
        (folder / "script_objects.pickle").write_bytes(search_path + pickled)
        (folder / "script_objects.py").write_text(_LOADER.format(fingerprint=fingerprint(objects)))

    return inputs.keep("code", write_files) / "script_objects.py"
