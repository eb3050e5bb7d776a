"""Sends to Weights & Biases, whose own WANDB_ variables apply."""

import os
from typing import Any

import wandb

from cohort._trackers.base import COLUMNS, Run, in_sections

# W&B's own step may never go back, as a resumed job's does.
_STEP = "train/global_step"


class Sender:
    """The library sends in the background, and never says what has arrived. So each row carries its
    place in the events, and the summary of a resumed run has that of the last row that W&B got.
    """

    place = 0

    def __init__(self, run: Run) -> None:
        defaults = {"PROJECT": "cohort", "RUN_ID": run.id, "NAME": run.name, "DIR": str(run.folder)}
        defaults |= {"INIT_TIMEOUT": "20", "CONSOLE": "off", "QUIET": "true", "RESUME": "allow"}
        for name, value in defaults.items():
            os.environ.setdefault(f"WANDB_{name}", value)
        self._run = wandb.init(config=run.settings, allow_val_change=True)
        self._key = f"_cohort_{run.id}"
        is_new = not (self._run.offline or self._run.resumed)
        place = self._run.summary.get(self._key, 0 if is_new else None)
        self.received = None if place is None else int(place)
        self._run.define_metric(_STEP)
        self._run.define_metric("*", step_metric=_STEP)

    def rewind(self, step: int) -> None:
        """W&B keeps both values of a step that comes again."""

    def log(self, step: int, values: dict[str, float], held_out: bool, when: float) -> None:
        self._log(step, in_sections(values, held_out) | {"_timestamp": when})

    def log_completions(self, step: int, rows: list[list[Any]]) -> None:
        self._log(step, {"completions": wandb.Table(columns=list(COLUMNS), data=rows)})

    def _log(self, step: int, row: dict[str, Any]) -> None:
        self._run.log(row | {_STEP: step, self._key: self.place})

    def flush(self) -> bool:
        return bool(self._run.offline)

    def finish(self, how: str) -> None:
        self._run.finish(exit_code=int(how == "failed"))
