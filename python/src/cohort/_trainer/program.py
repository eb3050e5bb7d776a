"""Runs the `cohort` program for a script."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from tqdm.auto import tqdm

from cohort._launcher import find_program

_PR_SET_PDEATHSIG = 1
# The program starts its own processes, whatever launched the script.
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS")
_RECORD = ["time", "level", "source", "message"]  # The keys of a line of --log-json.


class TrainingError(RuntimeError):
    """The program failed. Its `exit_code` is 2 for wrong input, and 1 if a retry may help."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def is_first_process() -> bool:
    """Of those that a launcher has started, it alone runs the program."""
    return os.environ.get("RANK", "0") == "0"


def pass_on(text: str) -> None:
    """A notebook shows only what goes through sys.stderr. A stream that fails holds nothing up."""
    with contextlib.suppress(OSError, ValueError):
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=sys.stderr)


def _split_record(line: str) -> tuple[str, dict[str, str] | None]:
    """What the user's code has printed, and the program's record that ends the line, if any."""
    printed, start, rest = line.rpartition('{"time":')
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(start + rest) if start else {}
        if list(record) == _RECORD and all(isinstance(value, str) for value in record.values()):
            return printed, record
    return line, None


def _relay(lines: Iterable[str], errors: list[str], quiet: bool) -> None:
    for line in lines:
        printed, record = _split_record(line.rstrip("\n"))
        shown = [printed] if printed or record is None else []
        if record is not None and record["level"] == "error":
            errors.append(record["message"])
        elif record is not None:
            level, text = record["level"], record["message"]
            shown.append(text if level == "info" else f"{level}: {text}")
        for text in [] if quiet else shown:
            pass_on(text)


def run(
    *arguments: Any, on_line: Callable[[str], object] = lambda line: None, quiet: bool = False
) -> None:
    """After an interrupt, this waits for the program to save. A second one ends it at once."""
    path, environment = find_program()
    if "WORLD_SIZE" in environment:
        environment = {k: v for k, v in environment.items() if k not in _OF_A_LAUNCHER}
    prctl = ctypes.CDLL(None).prctl
    process = subprocess.Popen(
        [path, *map(os.fspath, arguments), "--log-json"],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        # It hears of Ctrl-C once, from here, and it also saves and ends if the script is killed.
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
    )
    assert process.stdout is not None
    errors: list[str] = []
    relay = threading.Thread(target=_relay, args=(process.stderr, errors, quiet), daemon=True)
    relay.start()
    try:
        for line in process.stdout:
            on_line(line)
        process.wait()
    except BaseException:
        process.send_signal(signal.SIGINT)
        for line in process.stdout:
            with contextlib.suppress(Exception):
                on_line(line)
        process.wait()
        raise
    finally:
        process.kill()
        process.wait()
        process.stdout.close()
        relay.join(5)
    if code := process.returncode:
        ending = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        raise TrainingError("\n".join(errors) or f"cohort {ending}", code)
