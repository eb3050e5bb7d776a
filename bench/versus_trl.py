"""Times Cohort, with `dtype: auto`, and TRL at its best on workloads, in one run."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).resolve().parent
DTYPES = ["float32", "bfloat16"]
# Completions, or under sft rows, in one of TRL's micro-batches.
MICRO_BATCHES = {
    "small": [8, 32],
    "small-long": [8, 32],
    "qwen3.5-small": [8, 32],
    "qwen3.5": [4, 8],
    "mixture": [2],
    "math": [8, 16, 32],
    "forms": [2, 4, 8],
    "ragged": [],
    "sft": [1, 8],
    "forms-sft": [1, 4],
}


def sustained_rate(work: Callable[[], object], amount: float) -> float:
    """Per second, after the card has had time to warm up and slow down."""
    for _ in range(2):
        began, calls = time.perf_counter(), 0
        while time.perf_counter() - began < 2:
            for _ in range(20):
                work()
            torch.cuda.synchronize()
            calls += 20
    return amount * calls / (time.perf_counter() - began)


def ceilings() -> list[str]:
    """As flags of `cohort bench`."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    flops = sustained_rate(lambda: matrix @ matrix, 2 * 8192**3)
    bandwidth = sustained_rate(lambda: target.copy_(source), 2 * 2**30)
    return [f"--tflops={flops / 1e12:.0f}", f"--tb-per-s={bandwidth / 1e12:.2f}"]


def measure(name: str, command: list[Any]) -> dict[str, Any] | None:
    """Prints a run's figures, or why it gave none."""
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if run.returncode != 0:
        cause = (run.stderr.strip().splitlines() or [f"exit code {run.returncode}"])[-1]
        print(f"{name:<54} failed: {cause[:160]}", flush=True)
        return None
    for line in run.stderr.splitlines():
        if "warning:" in line or "attention " in line:
            print(line)
    result: dict[str, Any] = json.loads(run.stdout.splitlines()[-1])
    parts = (
        "{step_s:7.2f} s = rollout {rollout_s:6.2f} + learn {learn_s:6.2f}, {peak_gpu_gib:.1f} GiB"
    )
    print(f"{name:<54} {parts.format(**result)}", flush=True)
    return result


def trl_settings(workload: str, gpu: bool, args: argparse.Namespace) -> list[list[str]]:
    """The learning and the sampling settings are varied apart, since their times only add up."""
    if not MICRO_BATCHES[workload]:  # TRL cannot force a different length on each sample.
        return []
    chosen = args.trl_micro_batches or MICRO_BATCHES[workload][: 1 if args.quick else None]
    sizes = [[f"--micro-batch={size}"] for size in chosen]
    settings = [*sizes]
    if gpu and importlib.util.find_spec("liger_kernel"):
        settings += [[*size, "--liger"] for size in sizes]
    if "sft" in workload or args.trl_generate_only:
        return settings
    if workload != "forms":  # Continuous batching takes no images.
        settings.append([*sizes[0], "--sampler=continuous"])
    if gpu and importlib.util.find_spec("vllm"):
        settings.append([*sizes[0], "--sampler=vllm"])
    return settings


def best_of_trl(command: list[Any], dtype: str, settings: list[list[str]]) -> float | None:
    """Its best rollout plus its best learning, even if they come from different settings."""
    tries = ((f"TRL {dtype} {' '.join(s)}", [*command, f"--dtype={dtype}", *s]) for s in settings)
    runs = [run for name, words in tries if (run := measure(name, words))]
    if not runs:
        return None
    return float(min(run["rollout_s"] for run in runs) + min(run["learn_s"] for run in runs))


def compare(workload: str, args: argparse.Namespace, placement: list[str]) -> bool:
    """Returns whether each trainer gave a figure."""
    gpu = torch.cuda.is_available()
    shared = [f"--threads={args.threads}", f"--steps={args.steps}", f"--warmup={args.warmup}"]
    with tempfile.TemporaryDirectory() as folder:
        bench = [args.cohort, "bench", workload, "--json", *shared]
        ours = measure(f"Cohort, {workload}", [*bench, f"--keep={folder}", *placement])
        if ours is None:
            return False
        if "floor_s" in ours:
            print(f"floor {ours['floor_s']:.2f} s, Cohort {ours['step_s'] / ours['floor_s']:.2f}x")
        if "swap_s" in ours and gpu:
            print(f"a worker's pause for an adapter: {1000 * ours['swap_s']:.1f} ms")
        if args.profile:
            # Recording slows a step, so the figure above comes from a run without it.
            profiled = [args.cohort, "bench", workload, "--profile", *shared, *placement]
            sys.stdout.flush()
            if subprocess.run(profiled).returncode != 0:
                return False
        if args.without_trl:
            return True
        others = []
        if gpu and "sft" not in workload:
            others = [
                measure("Cohort, running ahead", [*bench, *placement, "--set=max_staleness=2"]),
                measure("Cohort, two processes", [*bench, "--learner-gpus=0", "--rollout-gpus=0"]),
            ]
        trl = [sys.executable, HERE / "trl_steps.py", folder, *shared]
        settings = trl_settings(workload, gpu, args)
        dtypes = args.trl_dtypes or (["bfloat16"] if gpu else DTYPES)
        theirs = {dtype: best for dtype in dtypes if (best := best_of_trl(trl, dtype, settings))}
    for dtype, seconds in theirs.items():
        print(f"TRL's best rollout plus learn in {dtype}: {seconds:.2f} s")
    if theirs:
        print(f"Cohort is {min(theirs.values()) / ours['step_s']:.2f} times as fast as TRL's best")
    return all(others) and (len(theirs) == len(set(dtypes)) or not settings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", choices=MICRO_BATCHES, nargs="+")
    parser.add_argument("--cohort", default=HERE.parent / "build/cohort")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--steps", type=int, default=2, help="steps to time")
    parser.add_argument("--warmup", type=int, default=1, help="steps before those")
    parser.add_argument("--without-trl", action="store_true", help="time only Cohort")
    parser.add_argument("--profile", action="store_true", help="also profile a step of Cohort")
    parser.add_argument("--quick", action="store_true", help="give TRL only its smallest batch")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", help="or only these")
    parser.add_argument("--trl-generate-only", action="store_true", help="and no other sampler")
    parser.add_argument(
        "--trl-dtypes", choices=DTYPES, nargs="+", help="both on a CPU, and bfloat16 on a GPU"
    )
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # Nothing is needed from the hub, and TRL reports its use.
    gpu = torch.cuda.is_available()
    placement = ["--device=cuda:0", *ceilings()] if gpu else ["--device=cpu"]
    torch.cuda.empty_cache()
    print(torch.cuda.get_device_name() if gpu else f"CPU, {args.threads} threads", *placement[1:])
    if gpu and not args.without_trl and not importlib.util.find_spec("liger_kernel"):
        print("Liger is not installed, so TRL runs without it.")
    results = [compare(workload, args, placement) for workload in args.workloads]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
