"""Copies a script's rewards, tools and environments for the processes that run them."""

import collections
import contextlib
import functools
import hashlib
import io
import os
import pickle
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from cohort._trainer.inputs import Inputs

# A resumed job knows the code by this text, so it holds nothing that varies between runs.
_LOADER = """\
# The code's fingerprint is {fingerprint}.
import pickle, sys
from pathlib import Path

with Path(__file__).with_suffix(".pickle").open("rb") as file:
    sys.path[:0] = pickle.load(file)
    globals().update(pickle.load(file))
"""
_PLAIN = (str, bytes, int, float, complex, type(None), range, os.PathLike)
_CACHED = type(functools.cache(len))
_HELD_BY_WRAPPERS = ("__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords")
_WRAPPERS = (types.MethodType, staticmethod, classmethod, property, functools.partial, _CACHED)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A cached function would be copied by its name, which only the script knows."""
        if type(value) is _CACHED:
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


def _is_own(module: Any) -> bool:
    """Whether the user wrote it, as against installed it."""
    if module == "__main__" or module not in sys.modules:
        return True
    file = getattr(sys.modules[module], "__file__", None)
    installed = file and not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return bool(file) and not installed and not str(file).startswith(sysconfig.get_path("stdlib"))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code, defaults = function.__code__, function.__defaults__ or ()
    for name in _names_in(code):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What a value refers to, each as the script would name it. Others' objects have no parts."""
    if isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, _WRAPPERS):
        yield from ((name, getattr(value, a)) for a in _HELD_BY_WRAPPERS if hasattr(value, a))
    elif isinstance(value, types.CodeType):
        yield name, value.co_consts
    elif isinstance(value, types.FunctionType):
        if _is_own(value.__module__):
            yield name, value.__code__
            yield from _variables(value)
        elif value.__closure__:  # Such as what a library's factory has made of its arguments.
            yield from (part for part in _variables(value) if part[0] in value.__code__.co_freevars)
        yield from ((f"{name}.{key}", item) for key, item in vars(value).items())
    elif _is_own((kind := value if isinstance(value, type) else type(value)).__module__):
        yield from ((k.__name__, k) for k in (kind.__bases__ if value is kind else [kind]))
        for key, item in getattr(value, "__dict__", {}).items():
            if not key.startswith(("__", "_abc_")) or isinstance(item, types.FunctionType):
                yield f"{name}.{key}", item


def _essence(value: Any) -> Any:
    """What a value is apart from its parts, without its place in memory or in a file."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, dict):
        return list(map(_essence, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(_essence(item)) for item in value)
    if isinstance(value, tuple):
        return list(map(_essence, value))
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, types.ModuleType):
        file = getattr(value, "__file__", None) or ""
        is_own = _is_own(value.__name__) and os.path.isfile(file)
        return Path(file).read_bytes() if is_own else value.__name__
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value.__name__
    return type(value).__name__, len(value) if isinstance(value, list) else 0


def _fingerprint(objects: Mapping[str, Any]) -> str:
    """Of the user's code and of the plain values that it refers to. A pickle varies by chance."""
    digest, seen = hashlib.sha256(), {}
    waiting = list(objects.values())
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            digest.update(b"again")
            continue
        digest.update(ascii(_essence(value)).encode())
        if not isinstance(value, _PLAIN):
            seen[id(value)] = value  # While it is held, no other has its id.
            waiting += (part for _, part in _parts("", value))
    return digest.hexdigest()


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
        inside = [part for part in _parts(name, value) if not _can_be_copied(part[1])]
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
        (folder / "script_objects.py").write_text(_LOADER.format(fingerprint=_fingerprint(objects)))

    return inputs.keep("code", write_files) / "script_objects.py"
