"""Shows a job's events, and keeps them as TRL does."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from cohort._trainer.program import pass_on


@dataclass
class TrainerState:
    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0
    log_history: list[dict[str, float]] = field(default_factory=list)


def _held_out(step: int, values: dict[str, float]) -> dict[str, float]:
    return {f"eval_{k}": v for k, v in values.items() if k != "step"} | {"step": step}


def _logged(path: Path, last: int) -> list[dict[str, Any]]:
    entries = []
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        for line in file:
            entries.append(json.loads(line))
    return [entry for entry in entries if entry["step"] <= last]


class Progress:
    def __init__(self, state: TrainerState, folder: Path, hidden: bool) -> None:
        self._folder = folder
        self._state = state
        self._bar = tqdm(unit="step", disable=hidden)
        self.saved: int | None = None
        self.losses: list[float] = []  # Of the steps that this run has taken itself.

    def show(self, line: str) -> None:
        try:
            ((kind, content),) = json.loads(line).items()
        except (ValueError, AttributeError):  # From a process that the job has started.
            return pass_on(line.rstrip("\n"))
        if kind == "step":
            self._step(content)
        elif kind == "evaluation":
            step, values = content.get("step", 0), content["values"]
            self._state.log_history.append(_held_out(step, values))
            shown = (f"{name} {values[name]:.4g}" for name in ("reward", "loss") if name in values)
            tqdm.write(f"held out at step {step}: {', '.join(shown)}")
        elif kind == "phase":
            self._bar.set_postfix_str(content)
        elif kind == "warning":
            pass_on(f"warning: {content}")
        elif kind == "checkpoint":
            self.saved = content
        elif kind == "resumed_from":
            self._resume(content)

    def _resume(self, step: int) -> None:
        state = self._state
        state.global_step = self._bar.n = self._bar.initial = step
        steps = _logged(self._folder / "metrics.jsonl", step)
        held_out = [_held_out(e["step"], e) for e in _logged(self._folder / "eval.jsonl", step)]
        state.log_history[:0] = sorted(steps + held_out, key=lambda entry: entry["step"])
        state.epoch = steps[-1]["epoch"] if steps else 0

    def _step(self, measures: dict[str, Any]) -> None:
        state, values = self._state, measures["values"]
        state.global_step, state.max_steps = measures["step"], measures["total_steps"]
        state.log_history.append(values | {"step": state.global_step})
        state.epoch = values.get("epoch", state.epoch)
        self.losses.append(float(values.get("loss", "nan")))
        self._bar.total = state.max_steps
        self._bar.set_postfix({k: values[k] for k in ("reward", "loss") if k in values}, False)
        self._bar.update(state.global_step - self._bar.n)

    def close(self, finished: bool) -> None:
        self._bar.close()
        if not finished and self.saved is not None:
            tqdm.write(f"Step {self.saved} is saved. train(resume_from_checkpoint=True) goes on.")
