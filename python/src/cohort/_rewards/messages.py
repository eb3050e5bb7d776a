"""What the server and the processes that run the function say to each other."""

import pickle
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

HEADER = struct.Struct("!Q")


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return HEADER.pack(len(data)) + data


@dataclass(frozen=True)
class Target:
    """A function or a class of the user's."""

    source: str  # A file's absolute path, or a module's name.
    name: str
    # The file as it was at the start, so that editing it cannot change a running job's scores.
    code: bytes | None


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    truncated: bool
    # Of an episode.
    messages_json: str = ""
    prompt_messages_json: str = ""
    sample: int = 0


@dataclass(frozen=True)
class Group:
    prompt: str
    messages_json: str
    columns_json: str
    completions: list[Completion]
    images: list[bytes]
    step: int
    max_steps: int
    prompt_column_json: str = ""


@dataclass(frozen=True)
class Loaded:
    """What the learner must know of a function."""

    needs: list[list[str]]  # A row needs one column of each list.
    takes_images: bool
    needs_images: bool
    code: str = ""  # A digest of its source files.


@dataclass(frozen=True)
class Failure:
    kind: str  # error, timeout or crash.
    summary: str  # One line, which never holds a row's contents.
    traceback: str = ""
    # The traceback without the exception's message, where that has one.
    frames: str | None = None


@dataclass(frozen=True)
class Scores:
    values: list[float | Failure | None]  # None is "does not apply".
    metrics: dict[str, list[float]] = field(default_factory=dict)

    @staticmethod
    def joined(parts: Iterable["Scores | Failure"]) -> "Scores":
        """A Failure stands for one completion."""
        scores = Scores([])
        for part in parts:
            if isinstance(part, Failure):
                scores.values.append(part)
                continue
            scores.values.extend(part.values)
            for name, values in part.metrics.items():
                scores.metrics.setdefault(name, []).extend(values)
        return scores
