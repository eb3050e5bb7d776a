"""What the server and the processes that hold episodes say to each other.

After the Setup and its reply, each message is a pair of a number and one of the requests below, and
its reply has the same number. Replies come in any order.
"""

import enum
from dataclasses import dataclass, field

from cohort._rewards.messages import Group, Loaded, Target

Key = tuple[int, int]  # An episode's group, and its place there.


@dataclass(frozen=True)
class Setup:
    tools: list[Target]
    environment: Target | None
    agent: Target | None
    # Those that run beside the environments, since they may read them.
    rewards: dict[str, Target]
    reward_timeouts: dict[str, float]
    describes: bool = True  # Only the first process needs to work the schemas out.


@dataclass(frozen=True)
class Described(Loaded):
    tools_json: str = "[]"
    has_reward: bool = False
    rewards: dict[str, Loaded] = field(default_factory=dict)


@dataclass(frozen=True)
class Play:
    key: Key
    request: bytes  # A PlayRequest. The reply is a PlayResponse's bytes, or a Failure.


@dataclass(frozen=True)
class Score:
    reward: str
    group_id: int
    group: Group


@dataclass(frozen=True)
class Close:
    """Ends an episode. The reply is an Ending."""

    key: Key


class Ending(enum.Enum):
    KEPT = enum.auto()  # Its environment waits for another episode.
    GONE = enum.auto()
    STILL_RUNNING = enum.auto()  # It has left a thread behind.


@dataclass(frozen=True)
class Release:
    """Closes one environment that waits, or else every one, even those in use."""

    everything: bool = False


@dataclass(frozen=True)
class Ping:
    """Answered at once, unless native code holds the interpreter's lock.

    The reply says for how many seconds the event loop was blocked since the episode's last request.
    """

    key: Key
