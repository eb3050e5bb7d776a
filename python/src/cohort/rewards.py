"""TRL's own reward functions, for a script whose imports now say `cohort`. They need TRL."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module("trl.rewards"), name)
