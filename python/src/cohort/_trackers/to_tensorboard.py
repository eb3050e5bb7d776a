"""Writes TensorBoard's event files."""

import html
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from cohort._trackers.base import COLUMNS, Run, in_sections


def _table_row(cells: list[Any]) -> str:
    texts = (html.escape(str(cell)).replace("\n", "<br>") for cell in cells)
    return "<tr>" + "".join(f"<td>{text}</td>" for text in texts) + "</tr>"


class Sender:
    place = 0

    def __init__(self, run: Run) -> None:
        folder = run.folder / "tensorboard"
        self.received = None if any(folder.glob("events.*")) else 0
        self._writer = EventFileWriter(str(folder))

    def _add(self, step: int, when: float | None = None, **content: Any) -> None:
        self._writer.add_event(Event(wall_time=when or time.time(), step=step, **content))

    def rewind(self, step: int) -> None:
        self._add(step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, values: dict[str, float], held_out: bool, when: float) -> None:
        named = in_sections(values, held_out).items()
        summary = Summary(value=[{"tag": k, "simple_value": v} for k, v in named])
        self._add(step, when, summary=summary)

    def log_completions(self, step: int, rows: list[list[Any]]) -> None:
        table = "<table>" + "".join(map(_table_row, [COLUMNS, *rows])) + "</table>"
        self._add(step, summary=text_pb("completions", table))

    def flush(self) -> bool:
        self._writer.flush()
        return True

    def finish(self, how: str) -> None:
        self._writer.close()
