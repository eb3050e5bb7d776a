"""A row of the table."""

import time
from collections.abc import Callable
from typing import NamedTuple

from features.inputs import Inputs

Measure = Callable[[Inputs, int], float]  # Seconds for an input of that size.


class Feature(NamedTuple):
    key: str
    title: str  # {} stands for the two sizes.
    small: int
    measure: Measure
    baseline_name: str
    baseline: Measure


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
