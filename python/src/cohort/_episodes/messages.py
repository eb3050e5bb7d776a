"""What the server and the processes that hold episodes say to each other.

After the Setup and its reply, each message is a pair of a number and one of the requests below, and
its reply has the same number. Replies come in any order.
"""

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
    """The reply says whether the episode has left a thread running."""

    key: Key


@dataclass(frozen=True)
class Ping:
    """Answered at once, unless native code holds the interpreter's lock."""
