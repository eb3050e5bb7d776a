"""Imports the user's code, and says what went wrong in it."""

import functools
import hashlib
import importlib
import importlib.util
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from cohort._rewards.conventions import ConventionError
from cohort._rewards.messages import Failure, Target


@functools.cache  # A file's tools, environment and rewards share its globals.
def _import_file(path: Path, code: bytes) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    name = "cohort_reward" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    lines = importlib.util.decode_source(code).splitlines(keepends=True)
    linecache.cache[str(path)] = (len(code), None, lines, str(path))
    exec(compile(code, path, "exec"), module.__dict__)
    return module


def load(target: Target) -> Callable[..., Any]:
    if target.code is None:
        module = importlib.import_module(target.source)
    else:
        module = _import_file(Path(target.source), target.code)
    try:
        function: Any = functools.reduce(getattr, target.name.split("."), module)
    except AttributeError:
        function = None
    if not callable(function):
        raise ConventionError(f"there is no function {target.name}")
    found: Callable[..., Any] = function
    return found


def digest(target: Target) -> str:
    """Of the function's file, and of the modules that it has imported from the same folder."""
    is_file = target.code is not None
    own = Path(target.source if is_file else sys.modules[target.source].__file__ or "")
    sources = [target.code] if target.code is not None else []
    for name, module in sorted(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(file, str) or (is_file and Path(file) == own):
            continue
        # Not merely below the folder, which may also hold a virtual environment.
        beside = Path(file).is_relative_to(own.parent / name.partition(".")[0])
        if (beside or Path(file).parent == own.parent) and os.path.isfile(file):
            sources.append(Path(file).read_bytes())
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


def describe(error: BaseException, target: Target) -> Failure:
    """The exception's message may quote a row, so only the traceback has it."""
    if isinstance(error, ConventionError):
        return Failure("error", str(error))
    report = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parent.parent)
    report.stack[:] = [entry for entry in report.stack if not entry.filename.startswith(ours)]
    entries = [entry for entry in report.stack if entry.filename == target.source] or report.stack
    place = f" at {Path(entries[-1].filename).name} line {entries[-1].lineno}" if entries else ""
    whole, frames = "".join(report.format()), "".join(report.stack.format())
    return Failure("error", type(error).__name__ + place, whole, frames)


def describe_loading(error: BaseException, target: Target) -> Failure:
    """No row has been seen yet, so the exception's message is safe."""
    failure = describe(error, target)
    return (
        Failure("error", f"{failure.summary}: {error}", failure.traceback)
        if failure.traceback
        else failure
    )
