"""Trains the tiny model of examples/forms on 2,000 and then 20,000 distinct 1200x800 forms.

Fails if a process's peak memory differs by 5% between the two, if the time for each row grows, if
the worker's memory grows while the learner is stalled, or if checking the rows takes a minute.
With --method sft there is no worker.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = ROOT / "examples/forms"
ROWS_PER_STEP = 20
FEWEST_ROWS = 400  # A shorter run may end before it is timed twice.
STALL_SECONDS = 10
MEMORY_MARGIN = 0.05
TIME_MARGIN = 0.10  # For the noise between two runs.


@dataclass
class Run:
    peak_mib: dict[str, float] = field(default_factory=dict)
    cpu_ms_per_row: float = 0
    wall_ms_per_row: float = 0
    stalled_growth: float = 0  # Of the worker's memory, as a share.


def memory_mib(pid: int, counter: str) -> float:
    words = Path(f"/proc/{pid}/status").read_text().split()
    return int(words[words.index(counter + ":") + 1]) / 1024


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def child_of(pid: int) -> int:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    [child] = [child for task in tasks for child in (task / "children").read_text().split()]
    return int(child)


def stall(learner: int, worker: int) -> float:
    """Freezes the learner, and returns the share by which the worker grows meanwhile."""
    before = memory_mib(worker, "VmRSS")
    os.kill(learner, signal.SIGSTOP)
    try:
        time.sleep(STALL_SECONDS)
        return memory_mib(worker, "VmRSS") / before - 1
    finally:
        os.kill(learner, signal.SIGCONT)


def watch(learner: subprocess.Popen[bytes], metrics: Path, steps: int, method: str) -> Run:
    """Follows a run from its first step, so that starting up is not counted as time for rows."""
    while not (metrics.exists() and metrics.stat().st_size > 0) and learner.poll() is None:
        time.sleep(0.1)
    run = Run()
    if learner.poll() is not None:
        return run
    processes = {"learner": learner.pid}
    if method == "grpo":
        processes["worker"] = child_of(learner.pid)
    samples: list[tuple[int, float]] = []  # Steps done, and CPU seconds.
    done, stalled = 0, False
    with metrics.open("rb") as lines:
        while learner.poll() is None:
            done += lines.read().count(b"\n")
            try:
                run.peak_mib = {name: memory_mib(pid, "VmHWM") for name, pid in processes.items()}
                if done < steps:
                    samples.append((done, sum(map(cpu_seconds, processes.values()))))
            except (OSError, ValueError):
                break  # The processes are ending.
            if "worker" in processes and not stalled and steps / 2 <= done < steps:
                run.stalled_growth, stalled = stall(*processes.values()), True
            time.sleep(0.1)
    (first_step, first_cpu), (last_step, last_cpu) = samples[0], samples[-1]
    run.cpu_ms_per_row = 1000 * (last_cpu - first_cpu) / (last_step - first_step) / ROWS_PER_STEP
    return run


def write_job(folder: Path, rows: int, method: str) -> Path:
    lines = (folder / "train.jsonl").read_text().splitlines(keepends=True)
    (folder / f"{rows}.jsonl").write_text("".join(lines[:rows]))
    job = {
        "model": "./model",
        "method": method,
        "dataset": {"path": f"{rows}.jsonl", "completion_column": "fields"},
        "eval": {"path": "test.jsonl", "every_steps": 50},
        "rewards": [{"builtin": "random"}] if method == "grpo" else [],  # So that no group is flat.
        "max_pixels": 2048,
        "lora": {"r": 4, "target_modules": ["q_proj", "v_proj"]},
        "max_completion_length": 1,
        "num_generations": 2,
        "prompts_per_step": ROWS_PER_STEP,
        "num_train_epochs": 1,
        "learning_rate": 1e-6,
        "save_steps": 50,
        "save_total_limit": 2,
        "log_completions": True,
        "output_dir": f"run-{rows}",
    }
    (folder / f"{rows}.json").write_text(json.dumps(job))
    return folder / f"{rows}.json"


def train(cohort: Path, folder: Path, rows: int, method: str) -> Run:
    layout = ["--device", "cpu", "--learners", "1", "--workers", "1", "--threads", "1"]
    command = [str(cohort), "train", str(write_job(folder, rows, method)), *layout]
    metrics, log = folder / f"run-{rows}/metrics.jsonl", folder / f"{rows}.log"
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as learner:
        run = watch(learner, metrics, rows // ROWS_PER_STEP, method)
    if learner.returncode != 0:
        sys.exit(f"training failed:\n{log.read_text()[-2000:]}")
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    run.wall_ms_per_row = 1000 * statistics.median(s["step_time"] for s in steps) / ROWS_PER_STEP
    trained = round(steps[-1]["epoch"] * rows)
    if method == "grpo":
        with (metrics.parent / "completions.jsonl").open() as completions:
            trained = len({json.loads(line)["row"] for line in completions})
    if trained != rows:
        sys.exit("the run did not train on every row")
    stalled = f"; worker {run.stalled_growth:+.1%} in a stall" if method == "grpo" else ""
    peaks = ", ".join(f"{name} {mib:.1f} MiB" for name, mib in run.peak_mib.items())
    print(
        f"{rows:,} rows: peak {peaks}; for each row {run.cpu_ms_per_row:.1f} ms of CPU and "
        f"{run.wall_ms_per_row:.1f} ms by the clock{stalled}",
        flush=True,
    )
    return run


def check_seconds(cohort: Path, folder: Path, rows: int, method: str) -> float:
    start = time.monotonic()
    subprocess.run([cohort, "check", write_job(folder, rows, method)], check=True)
    seconds = time.monotonic() - start
    print(f"cohort check took {seconds:.1f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohort", type=Path, default=ROOT / "build/cohort")
    parser.add_argument("--rows", type=int, nargs=2, default=[2000, 20000], metavar="N")
    parser.add_argument("--method", choices=["grpo", "sft"], default="grpo")
    args = parser.parse_args()
    if not FEWEST_ROWS <= args.rows[0] < args.rows[1] or any(n % ROWS_PER_STEP for n in args.rows):
        parser.error(f"--rows takes two rising multiples of {ROWS_PER_STEP}, from {FEWEST_ROWS} on")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = ["--train", str(max(args.rows)), "--test", "20"]
        subprocess.run([sys.executable, EXAMPLE / "make_forms.py", folder, *sizes], check=True)
        subprocess.run([sys.executable, EXAMPLE / "make_model.py", folder / "model"], check=True)
        seconds = check_seconds(args.cohort, folder, max(args.rows), args.method)
        short, long = (train(args.cohort, folder, rows, args.method) for rows in args.rows)
    targets = {
        f"the {name}'s peak memory is flat": abs(long.peak_mib[name] / mib - 1) < MEMORY_MARGIN
        for name, mib in short.peak_mib.items()
    } | {
        "time for each row is flat": long.cpu_ms_per_row < (1 + TIME_MARGIN) * short.cpu_ms_per_row,
        "checking takes under a minute": seconds < 60,
    }
    if args.method == "grpo":
        targets["a stall does not grow the worker"] = long.stalled_growth < MEMORY_MARGIN
    for target, met in targets.items():
        print("met:   " if met else "MISSED:", target)
    sys.exit(0 if all(targets.values()) else 1)


if __name__ == "__main__":
    main()
