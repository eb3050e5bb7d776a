"""Measures what slow tools cost episodes of eight turns, and how much is prefilled twice.

Runs with instant and with slow tools take turns, and sample the same tokens. Every reward is equal,
so nothing is learned and the time is the sampler's. This file is also the job's agent.
"""

import argparse
import json
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from run_job import ROOT, train

TURNS = 8
SAMPLES = 8


def agent(base_url: str, api_key: str, prompt: list[Any], delay: float, tokens: int) -> float:
    for turn in range(TURNS):
        if turn > 0:
            time.sleep(delay)
            prompt = [*prompt, {"role": "user", "content": f"Page {turn} is blank. Go on."}]
        body = json.dumps({"messages": prompt, "max_tokens": tokens}).encode()
        headers = {"Authorization": f"Bearer {api_key}"}
        request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
        with urllib.request.urlopen(request) as reply:
            prompt = [*prompt, json.load(reply)["choices"][0]["message"]]
    return 0


def measure(args: argparse.Namespace, groups: int, delay: float) -> dict[str, float]:
    """Returns the metrics of the last step."""
    prompts = (
        [{"role": "user", "content": f"Tell a story about {n} ships."}] for n in range(groups)
    )
    rows = ({"prompt": prompt, "delay": delay, "tokens": args.tokens} for prompt in prompts)
    job = {
        "model": args.model,
        "dataset": {"path": "rows.jsonl"},
        "agent": {"python": f"{Path(__file__).resolve()}:agent"},
        "max_steps": 1 + args.warmup,
        "prompts_per_step": groups,
        "num_generations": SAMPLES,
        "max_prompt_length": 128,
        "max_completion_length": TURNS * (args.tokens + 64),
        "max_staleness": 0,
    }
    files = {"rows.jsonl": "".join(json.dumps(row) + "\n" for row in rows)}
    steps, log = train(args.cohort, job, files, *args.flags)
    metrics = steps[-1]
    if metrics["episodes/turns"] != TURNS:
        sys.exit(f"the episodes had {metrics['episodes/turns']} turns\n{log}")
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cohort", type=Path, default=ROOT / "build/cohort")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a full path")
    add("--groups", type=int, nargs="+", default=[1, 4], help=f"each of {SAMPLES} episodes")
    add("--tokens", type=int, default=16, help="the most that a turn samples")
    add("--delay", type=float, default=0.2, help="seconds a tool")
    add("--warmup", type=int, default=1, help="steps before the timed one")
    add("--turns", type=int, nargs=2, help="instead, compare two lengths on a tiny model")
    add("flags", nargs="*", help="for `cohort train`, after --")
    args = parser.parse_args()
    if args.turns:
        from long_episodes import compare

        return compare(args.cohort, args.turns, args.flags)
    for groups in args.groups:
        instant, slow = (measure(args, groups, delay) for delay in (0, args.delay))
        rates = [run["completion_tokens"] / run["time/rollout"] for run in (instant, slow)]
        print(
            f"{groups * SAMPLES} episodes: {rates[0]:.0f} tokens/s with instant tools, and "
            f"{rates[1]:.0f} with slow ones ({rates[1] / rates[0]:.0%}); "
            f"{slow['episodes/prefilled_tokens']:.0f} tokens prefilled, "
            f"of {slow['episodes/new_tokens']:.0f} new",
            flush=True,
        )


if __name__ == "__main__":
    main()
