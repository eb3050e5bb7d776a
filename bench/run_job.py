"""Trains one job in a folder of its own, for the benchmarks that read its metrics."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Run(NamedTuple):
    steps: list[dict[str, Any]]  # The metrics of each.
    log: str


def train(cohort: Path, job: dict[str, Any], files: dict[str, str], *flags: str) -> Run:
    """`files` are written beside the job."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, text in {**files, "job.yaml": json.dumps({**job, "output_dir": "out"})}.items():
            (folder / name).write_text(text)
        result = subprocess.run(
            [cohort, "train", folder / "job.yaml", "--python", sys.executable, *flags],
            env={**os.environ, "PYTHONPATH": str(ROOT / "python/src")},
            capture_output=True,
            text=True,
        )
        if result.returncode != 0:
            sys.exit(result.stderr)
        lines = (folder / "out/metrics.jsonl").read_text().splitlines()
        return Run(list(map(json.loads, lines)), result.stderr)
