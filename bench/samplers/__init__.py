"""The samplers that versus_samplers.py compares Cohort with."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

Prompts = list[list[int]]


class Rollout(NamedTuple):
    steps: list[Prompts]  # The first is a warm-up. No prompt comes twice.
    samples: int
    tokens: int

    def median_seconds(self, sample: Callable[[Prompts], list[list[int]]]) -> float:
        """`sample` returns the ids of every sample, prompt by prompt."""
        seconds = []
        for prompts in self.steps:
            began = time.perf_counter()
            drawn = sample(prompts)
            seconds.append(time.perf_counter() - began)
            if list(map(len, drawn)) != [self.tokens] * (len(prompts) * self.samples):
                raise RuntimeError(f"the samples have the lengths {list(map(len, drawn))}")
            if len(set(map(tuple, drawn))) <= len(prompts):
                raise RuntimeError("the samples of a prompt are all the same")
        return statistics.median(seconds[1:])


class Answer(NamedTuple):
    text: str
    tokens_per_s: float  # From its first token to its last.
