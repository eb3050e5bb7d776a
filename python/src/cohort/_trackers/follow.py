"""Follows the events that a job appends to a file, and sends them to one tracker."""

import contextlib
import importlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cohort._trackers.base import Run, Tracker

_POLL_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 60
_EVENTS_AT_ONCE = 100
_CREDENTIALS = re.compile(r"://\S*@")


class Events:
    """The file, and how much of it one tracker has got."""

    def __init__(self, folder: Path, tracker: str) -> None:
        self._path = folder / "events.jsonl"
        self._cursor = folder / f"{tracker}.sent"
        described: dict[str, Any] = {}
        for event, _ in self.after(0):
            described |= {key: event[key] for key in ("id", "name", "settings") if key in event}
        self.run = Run(**described, folder=folder)
        self.sent = 0
        with contextlib.suppress(FileNotFoundError, ValueError):
            run, offset = self._cursor.read_text().split()
            self.sent = int(offset) if run == self.run.id else 0

    def after(self, offset: int) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole event, with the offset of its end."""
        with self._path.open("rb") as file:
            file.seek(offset)
            while (line := file.readline()).endswith(b"\n"):
                with contextlib.suppress(ValueError):
                    yield json.loads(line), file.tell()

    def mark_sent(self, offset: int) -> None:
        scratch = self._cursor.with_suffix(".new")
        scratch.write_text(f"{self.run.id} {offset}")
        scratch.replace(self._cursor)
        self.sent = offset

    def has_ended(self, attempt: str) -> bool:
        with self._path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 100))
            return f'"attempt":"{attempt}"'.encode() in file.read()


def _send(event: dict[str, Any], tracker: Tracker) -> None:
    if "resumed_from" in event:
        tracker.rewind(event["resumed_from"])
    elif measures := event.get("step") or event.get("evaluation"):
        # JSON has a figure that is not finite as text.
        values = {k: float(v) for k, v in measures.get("values", {}).items() if k != "step"}
        when = event.get("time", time.time())
        tracker.log(measures.get("step", 0), values, "evaluation" in event, when)
    elif group := event.get("example"):
        start = [group["step"], group.get("prompt", "")]
        rows = [
            [*start, sample.get("text", ""), sample.get("reward"), sample.get("advantage", 0.0)]
            for sample in group.get("completions", [])
        ]
        tracker.log_completions(group["step"], rows)


def _follow(events: Events, tracker: Tracker, attempt: str) -> None:
    if tracker.received is not None:
        events.mark_sent(tracker.received)
    end = events.sent
    while True:
        start, how = end, None
        for count, (event, end) in enumerate(events.after(start), 1):
            tracker.place = end
            _send(event, tracker)
            how = event["end"] if event.get("attempt") == attempt else None
            if count == _EVENTS_AT_ONCE:
                break
        if end == start:
            time.sleep(_POLL_SECONDS)
            continue
        if tracker.flush():
            events.mark_sent(end)
        if how:
            return tracker.finish(how)


def main() -> None:
    name, folder, attempt = sys.argv[1:]
    os.nice(5)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # So that no library waits for a login.
    events = Events(Path(folder), name)
    sender = importlib.import_module(f"cohort._trackers.to_{name}").Sender
    pause, last_cause = 1, ""
    while True:
        try:
            return _follow(events, sender(events.run), attempt)
        except Exception as error:
            if (cause := type(error).__name__) != last_cause:
                text = _CREDENTIALS.sub("://", str(error))
                print(f"warning: {name} failed, and training goes on: {text}", file=sys.stderr)
            last_cause = cause
        again = time.monotonic() + pause
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if events.has_ended(attempt):
            sys.exit(1)
        while time.monotonic() < again and not events.has_ended(attempt):
            time.sleep(_POLL_SECONDS)
