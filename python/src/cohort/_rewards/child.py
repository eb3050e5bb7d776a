"""The main program of a process that runs the user's function."""

import faulthandler
import hashlib
import importlib
import importlib.util
import linecache
import os
import pickle
import signal
import socket
import sys
import traceback
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import ModuleType

from cohort._rewards.conventions import ConventionError, RewardFunction
from cohort._rewards.messages import HEADER, Failure, Group, Target, frame
from cohort._rewards.supervisor import fork_supervised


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


def _load(target: Target) -> RewardFunction:
    if target.code is None:
        module = importlib.import_module(target.source)
    else:
        module = _import_file(Path(target.source), target.code)
    try:
        function = reduce(getattr, target.name.split("."), module)
    except AttributeError:
        function = None
    if not callable(function):
        raise ConventionError(f"there is no function {target.name}")
    return RewardFunction(function)


def _digest(target: Target) -> str:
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


def _describe(error: BaseException, target: Target) -> Failure:
    """The exception's message may quote a row, so only the traceback has it."""
    if isinstance(error, ConventionError):
        return Failure("error", str(error))
    report = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parent)
    report.stack[:] = [entry for entry in report.stack if not entry.filename.startswith(ours)]
    entries = [entry for entry in report.stack if entry.filename == target.source] or report.stack
    place = f" at {Path(entries[-1].filename).name} line {entries[-1].lineno}" if entries else ""
    return Failure("error", type(error).__name__ + place, "".join(report.format()))


def main(channel_fd: int, stacks_fd: int) -> None:
    if sys.platform == "linux":
        fork_supervised([channel_fd, stacks_fd])
    for fd in (channel_fd, stacks_fd):
        os.set_inheritable(fd, False)
    # These report even from inside native code that holds the interpreter's lock.
    faulthandler.enable(stacks_fd)
    faulthandler.register(signal.SIGUSR1, stacks_fd)
    channel = socket.socket(fileno=channel_fd)
    incoming = channel.makefile("rb")

    def receive() -> object:
        header = incoming.read(HEADER.size)
        if not header:
            os._exit(0)
        return pickle.loads(incoming.read(HEADER.unpack(header)[0]))

    target = receive()
    assert isinstance(target, Target)
    try:
        function = _load(target)
        loaded = replace(function.describe(), code=_digest(target))
    except BaseException as error:
        failure = _describe(error, target)
        if failure.traceback:  # No row has been seen yet, so the message is safe.
            failure = Failure("error", f"{failure.summary}: {error}", failure.traceback)
        channel.sendall(frame(failure))
        return
    channel.sendall(frame(loaded))
    while True:
        group = receive()
        assert isinstance(group, Group)
        try:
            reply = frame(function(group))
        except BaseException as error:
            reply = frame(_describe(error, target))
        channel.sendall(reply)
