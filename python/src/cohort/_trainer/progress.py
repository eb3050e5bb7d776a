"""Shows a job's events, and keeps them as TRL does."""

import json
import sys
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm


@dataclass
class TrainerState:
    global_step: int = 0
    max_steps: int = 0
    log_history: list[dict[str, float]] = field(default_factory=list)


class Progress:
    def __init__(self, state: TrainerState, hidden: bool) -> None:
        self._state = state
        self._bar = tqdm(unit="step", disable=hidden)
        self.saved: int | None = None

    def show(self, line: str) -> None:
        ((kind, content),) = json.loads(line).items()
        if kind == "step":
            self._step(content)
        elif kind == "evaluation":
            step, values = content.get("step", 0), content["values"]
            self._state.log_history.append(
                {f"eval_{k}": v for k, v in values.items()} | {"step": step}
            )
            shown = (f"{name} {values[name]:.4g}" for name in ("reward", "loss") if name in values)
            tqdm.write(f"held out at step {step}: {', '.join(shown)}")
        elif kind == "phase":
            self._bar.set_postfix_str(content)
        elif kind == "warning":
            tqdm.write(f"warning: {content}", file=sys.stderr)
        elif kind == "checkpoint":
            self.saved = content
        elif kind == "resumed_from":
            self._state.global_step = self._bar.n = self._bar.initial = content

    def _step(self, measures: dict[str, Any]) -> None:
        state, values = self._state, measures["values"]
        state.global_step, state.max_steps = measures["step"], measures["total_steps"]
        state.log_history.append(values | {"step": state.global_step})
        self._bar.total = state.max_steps
        self._bar.set_postfix({k: values[k] for k in ("reward", "loss") if k in values}, False)
        self._bar.update(state.global_step - self._bar.n)

    def close(self, finished: bool) -> None:
        self._bar.close()
        if not finished and self.saved is not None:
            tqdm.write(f"Step {self.saved} is saved. train(resume_from_checkpoint=True) goes on.")
