"""Measures how much throughput a Python reward that takes 200 ms a call costs.

It trains the quickstart's job with completions of a fixed length, so that every run does the same
work. Runs with and without the delay take turns, and each pair gives one ratio.
"""

import argparse
import statistics
from pathlib import Path

from run_job import ROOT, train

WARM_UP_STEPS = 2
REWARD = """\
import time

def reward(completions, **kwargs):
    time.sleep({delay})
    return list(range(len(completions)))
"""


def step_seconds(args: argparse.Namespace, staleness: int, delay: float) -> float:
    job = {
        "model": args.model,
        "dataset": {"path": str(ROOT / "examples/quickstart/train.jsonl")},
        "rewards": [{"python": "reward.py:reward"}],
        "lora": {"r": 8},
        "max_steps": WARM_UP_STEPS + args.steps,
        "prompts_per_step": args.prompts,
        "num_generations": 4,
        "max_completion_length": args.tokens,
        "benchmark": {"completion_lengths": [args.tokens] * 4},
        "max_staleness": staleness,
        "save_steps": 0,
    }
    steps = train(args.cohort, job, {"reward.py": REWARD.format(delay=delay)}).steps
    return statistics.fmean(step["step_time"] for step in steps[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cohort", type=Path, default=ROOT / "build/cohort")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a full path")
    add("--prompts", type=int, default=4, help="groups, and so calls, in a step")
    add("--tokens", type=int, default=4, help="the length of a completion")
    add("--steps", type=int, default=8, help="timed steps in a run")
    add("--pairs", type=int, default=3)
    add("--delay", type=float, default=0.2, help="seconds a call")
    add("--staleness", type=int, nargs="+", default=[1], help="values of max_staleness")
    args = parser.parse_args()
    for staleness in args.staleness:
        costs = []
        for pair in range(args.pairs):
            order = (0, args.delay) if pair % 2 == 0 else (args.delay, 0)
            seconds = {delay: step_seconds(args, staleness, delay) for delay in order}
            costs.append(1 - seconds[0] / seconds[args.delay])
            print(f"  {seconds[0]:.3f} s a step, and {seconds[args.delay]:.3f} s with the delay")
        print(
            f"max_staleness {staleness}: the delay costs {statistics.median(costs):.1%} of "
            f"throughput (pairs from {min(costs):.1%} to {max(costs):.1%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
