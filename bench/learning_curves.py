"""Trains the quickstart with Cohort and with TRL, and draws held-out reward by step and by time.

Finished runs are kept in the results file, so this goes on where it stopped, and with all of them
there it only redraws.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parent.parent
JOB = ROOT / "examples/quickstart/job.yaml"
TRAINERS = {"Cohort, on-policy": 0, "Cohort, max_staleness 2": 2, "TRL": None}

# Step, seconds of training so far without evaluation, and held-out reward.
Curve = list[list[float]]


def cohort_curve(cohort: Path, seed: int, staleness: int) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"seed": seed, "max_staleness": staleness, "output_dir": folder}
        flags = [f"--set={name}={value}" for name, value in settings.items()]
        subprocess.run([cohort, "train", JOB, *flags], check=True)
        steps, evaluations = (
            [json.loads(line) for line in (Path(folder) / name).read_text().splitlines()]
            for name in ("metrics.jsonl", "eval.jsonl")
        )
    seconds = [step["step_time"] for step in steps]
    return [[line["step"], sum(seconds[: line["step"]]), line["reward"]] for line in evaluations]


def trl_curve(cohort: Path, seed: int) -> Curve:
    """Cohort scores TRL's adapters, so that one evaluation judges both."""
    with tempfile.TemporaryDirectory() as folder:
        script = ROOT / "bench/trl_quickstart.py"
        subprocess.run([sys.executable, script, JOB, folder, str(seed)], check=True)
        curve = []
        for step, seconds in [(0, 0), *json.loads((Path(folder) / "seconds.json").read_text())]:
            adapter = [f"--adapter={folder}/checkpoint-{step}"] if step else []
            figures = subprocess.check_output([cohort, "eval", JOB, "--json", *adapter])
            curve.append([step, seconds, json.loads(figures)["reward"]])
    return curve


def draw(results: dict[str, dict[str, Curve]], path: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for axis, (panel, title) in enumerate(
        zip(panels, ("step", "seconds of training"), strict=True)
    ):
        for colour, (name, seeds) in enumerate(results.items()):
            for index, curve in enumerate(seeds.values()):
                points = [point[axis] for point in curve], [point[2] for point in curve]
                panel.plot(*points, f"C{colour}.-", alpha=0.7, label=None if index else name)
        panel.set(xlabel=title, ylim=(0, 1.02))
    panels[0].set(ylabel="held-out reward", xticks=[point[0] for point in curve])
    panels[1].legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohort", type=Path, default=ROOT / "build/cohort")
    parser.add_argument("--results", type=Path, default=ROOT / "docs/images/learning.json")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for name, staleness in TRAINERS.items():
        for seed in range(args.seeds):
            if str(seed) in results.setdefault(name, {}):
                continue
            if staleness is None:
                curve = trl_curve(args.cohort, seed)
            else:
                curve = cohort_curve(args.cohort, seed, staleness)
            results[name][str(seed)] = [[round(value, 3) for value in point] for point in curve]
            args.results.write_text(json.dumps(results) + "\n")
    draw(results, args.results.with_suffix(".png"))
    for name, seeds in results.items():
        rewards = [curve[-1][2] for curve in seeds.values()]
        seconds = statistics.mean(curve[-1][1] for curve in seeds.values())
        print(f"{name:<26} {statistics.mean(rewards):.3f} {rewards} in {seconds:.0f} s")


if __name__ == "__main__":
    main()
