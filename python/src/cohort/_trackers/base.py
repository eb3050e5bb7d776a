"""What the job tells its trackers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

COLUMNS = ["step", "prompt", "completion", "reward", "advantage"]


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    settings: dict[str, Any]
    folder: Path  # For the tracker's own files.


class Tracker(Protocol):
    """Its constructor takes a Run, and goes on with that run if the tracker knows it."""

    # How much of the events' file the tracker says that it has, whatever was sent. None if it
    # cannot tell.
    received: int | None
    place: int  # In that file, the end of the event that it is being given.

    def rewind(self, step: int) -> None:
        """The job goes on after this step, so later ones will come again."""

    def log(self, step: int, values: dict[str, float], held_out: bool, when: float) -> None:
        """`when` is the Unix time of the step, which may be long before it is sent."""

    def log_completions(self, step: int, rows: list[list[Any]]) -> None:
        """Each row has the COLUMNS."""

    def flush(self) -> bool:
        """Whether all that it was given has arrived. If not, a later attempt sends it again."""

    def finish(self, how: str) -> None:
        """`how` is finished, stopped or failed."""


def in_sections(values: dict[str, float], held_out: bool) -> dict[str, float]:
    """The names that TRL gives to TensorBoard and W&B."""
    return {f"{'eval' if held_out else 'train'}/{name}": value for name, value in values.items()}
