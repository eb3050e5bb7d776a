"""Trains the same jobs with Cohort and with TRL, and draws held-out reward by step.

Finished runs are kept in the results file, so this goes on where it stopped, and with all of them
there it only redraws. `cohort eval` scores every trainer's adapters, with the same random draws.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import yaml

ROOT = Path(__file__).resolve().parent.parent
SORTING = ROOT / "examples/sorting"
ONE_CORE = ["--workers=0", "--threads=1"]

# Held-out rewards by experiment, trainer, seed and step.
Results = dict[str, dict[str, dict[str, dict[str, float]]]]


@dataclass
class Experiment:
    job: Path
    settings: dict[str, Any]
    trainers: dict[str, dict[str, Any]]  # Each with its own settings.
    seeds: range


EXPERIMENTS = {
    "high_rate": Experiment(
        SORTING / "grpo.yaml",
        {"learning_rate": 2e-4, "max_steps": 30, "save_steps": 10},
        {
            "on-policy": {"max_staleness": 0},
            "ahead, ratio_baseline: sampler": {"max_staleness": 1, "ratio_baseline": "sampler"},
            "ahead, ratio_baseline: learner": {"max_staleness": 1, "ratio_baseline": "learner"},
        },
        range(5),
    ),
    "defaults": Experiment(
        SORTING / "grpo.yaml",
        {"save_steps": 25},
        {"TRL": {}, "Cohort, on-policy": {"max_staleness": 0}, "Cohort's defaults": {}},
        range(5),
    ),
}


def run(*command: object) -> str:
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=one_thread)
    if done.returncode != 0:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout


def held_out_reward(cohort: Path, job: Path, adapter: Path | None) -> float:
    flags = [f"--adapter={adapter}"] if adapter else []
    return round(
        float(json.loads(run(cohort, "eval", job, "--json", *flags, *ONE_CORE))["reward"]), 4
    )


def train(cohort: Path, experiment: Experiment, trainer: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = experiment.settings | experiment.trainers[trainer]
        settings |= {"seed": seed, "eval": "null", "output_dir": folder / "cohort"}
        flags = [f"--set={name}={value}" for name, value in settings.items()]
        # For TRL, one step is enough to have all settings written out.
        length = ["--set=max_steps=1"] if trainer == "TRL" else []
        run(cohort, "train", experiment.job, *flags, *length, *ONE_CORE)
        adapters = list(folder.glob("cohort/checkpoints/step-*"))
        if trainer == "TRL":
            job = yaml.safe_load((folder / "cohort/job.yaml").read_text())
            job["max_steps"] = (yaml.safe_load(experiment.job.read_text()) | settings)["max_steps"]
            (folder / "trl.yaml").write_text(yaml.safe_dump(job))
            run(sys.executable, ROOT / "bench/trl_job.py", folder / "trl.yaml", folder / "trl")
            adapters = list(folder.glob("trl/checkpoint-*"))
        steps = sorted((int(adapter.name.split("-")[1]), adapter) for adapter in adapters)
        return {str(step): held_out_reward(cohort, experiment.job, path) for step, path in steps}


def chance_of_gap(a: list[float], b: list[float], shuffles: int = 20_000) -> float:
    """A permutation test: how often two means are this far apart if the trainer does not matter."""
    gap, both, draw = abs(statistics.mean(a) - statistics.mean(b)), a + b, random.Random(0)
    as_far = 0
    for _ in range(shuffles):
        draw.shuffle(both)
        as_far += abs(statistics.fmean(both[: len(a)]) - statistics.fmean(both[len(a) :])) >= gap
    return as_far / shuffles


def by_step(seeds: dict[str, dict[str, float]]) -> dict[int, list[float]]:
    steps = next(iter(seeds.values()))
    return {int(step): [curve[step] for curve in seeds.values()] for step in steps}


def report(results: Results) -> None:
    for name, trainers in results.items():
        first = by_step(next(iter(trainers.values())))
        print(f"{name}: mean ± deviation, and the chance of the last gap to the first trainer")
        for trainer, seeds in trainers.items():
            rewards = by_step(seeds)
            cells = [
                f"{step}: {statistics.mean(r):.3f} ± {statistics.stdev(r):.3f}"
                for step, r in rewards.items()
            ]
            chance = chance_of_gap(first[max(first)], rewards[max(rewards)])
            print(f"  {trainer:<32} {len(seeds):>2} seeds  {'  '.join(cells)}  p = {chance:.2f}")


def draw(results: Results, path: Path) -> None:
    titles = {"defaults": "the default rate", "high_rate": "ten times that rate"}
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, (name, title) in zip(panels, titles.items(), strict=True):
        for trainer, seeds in results[name].items():
            rewards = by_step(seeds)
            panel.plot(
                list(rewards), [statistics.mean(r) for r in rewards.values()], ".-", label=trainer
            )
            spread = ([edge(r) for r in rewards.values()] for edge in (min, max))
            panel.fill_between(list(rewards), *spread, alpha=0.15)
        panel.set(title=title, xlabel="step", xticks=list(rewards))
        panel.legend(loc="lower right", frameon=False)
    panels[0].set(ylabel="held-out reward")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohort", type=Path, default=ROOT / "build/cohort")
    parser.add_argument("--results", type=Path, default=ROOT / "docs/images/learning.json")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, with one core each")
    args = parser.parse_args()
    results: Results = json.loads(args.results.read_text()) if args.results.exists() else {}
    missing = [
        (name, trainer, seed)
        for name, experiment in EXPERIMENTS.items()
        for seed in experiment.seeds
        for trainer in experiment.trainers
        if str(seed) not in results.setdefault(name, {}).setdefault(trainer, {})
    ]
    if missing:
        run(args.cohort, "train", SORTING / "sft.yaml", *ONE_CORE)
    jobs = {EXPERIMENTS[name].job for name, _, _ in missing}
    start = {job: held_out_reward(args.cohort, job, None) for job in jobs}
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {pool.submit(train, args.cohort, EXPERIMENTS[m[0]], *m[1:]): m for m in missing}
        for done in as_completed(runs):
            name, trainer, seed = runs[done]
            results[name][trainer][str(seed)] = {"0": start[EXPERIMENTS[name].job]} | done.result()
            args.results.write_text(json.dumps(results) + "\n")
    report(results)
    draw(results, args.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
