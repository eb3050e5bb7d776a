"""Sends to Weights & Biases, whose own WANDB_ variables apply."""

import os
from typing import Any

import wandb

from cohort._trackers.base import COLUMNS, Run, in_sections

# W&B's own step may never go back, as a resumed job's does.
_STEP = "train/global_step"


class Sender:
    is_new = False

    def __init__(self, run: Run) -> None:
        defaults = {"PROJECT": "cohort", "RUN_ID": run.id, "NAME": run.name, "DIR": str(run.folder)}
        defaults |= {"INIT_TIMEOUT": "20", "CONSOLE": "off", "QUIET": "true", "RESUME": "allow"}
        for name, value in defaults.items():
            os.environ.setdefault(f"WANDB_{name}", value)
        self._run = wandb.init(config=run.settings, allow_val_change=True)
        self._run.define_metric(_STEP)
        self._run.define_metric("*", step_metric=_STEP)

    def rewind(self, step: int) -> None:
        """W&B keeps both values of a step that comes again."""

    def log(self, step: int, values: dict[str, float], held_out: bool, when: float) -> None:
        self._run.log({**in_sections(values, held_out), _STEP: step, "_timestamp": when})

    def log_completions(self, step: int, rows: list[list[Any]]) -> None:
        self._run.log({"completions": wandb.Table(columns=list(COLUMNS), data=rows), _STEP: step})

    def flush(self) -> None:
        """The library keeps all on disk, and sends it when it can."""

    def finish(self, how: str) -> None:
        self._run.finish(exit_code=int(how == "failed"))
