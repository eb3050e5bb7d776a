"""Runs programs for the benchmarks: a command, a job in a folder of its own, or a server."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{ROOT}/python/src:{ROOT}/bench"}


class Run(NamedTuple):
    steps: list[dict[str, Any]]  # The metrics of each.
    log: str


def use_cores(count: int) -> None:
    """For this process and its children, which all have threads that their flags do not count."""
    cores = sorted(os.sched_getaffinity(0))
    if not 1 <= count <= len(cores):
        sys.exit(f"--threads must be from 1 to {len(cores)}")
    os.sched_setaffinity(0, cores[:count])


def run(*command: object, **variables: str) -> subprocess.CompletedProcess[str]:
    """Ends the benchmark if the command fails."""
    words = list(map(str, command))
    result = subprocess.run(words, env=ENVIRONMENT | variables, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result


def train(cohort: Path, job: dict[str, Any], files: dict[str, str], *flags: str) -> Run:
    """`files` are written beside the job."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, text in {**files, "job.yaml": json.dumps({**job, "output_dir": "out"})}.items():
            (folder / name).write_text(text)
        result = run(cohort, "train", folder / "job.yaml", "--python", sys.executable, *flags)
        lines = (folder / "out/metrics.jsonl").read_text().splitlines()
        return Run(list(map(json.loads, lines)), result.stderr)


@contextlib.contextmanager
def serving(*command: object, ready: str, **variables: str) -> Iterator[str]:
    """Yields the first group of `ready`, a pattern, once the server has printed a match."""
    with tempfile.NamedTemporaryFile() as output:
        log, deadline = Path(output.name), time.monotonic() + 300
        server = subprocess.Popen(
            list(map(str, command)), env=ENVIRONMENT | variables, stdout=output, stderr=output
        )
        try:
            while not (found := re.search(ready, log.read_text(errors="replace"))):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command[0]} did not start:\n{log.read_text(errors='replace')}")
                time.sleep(0.01)
            yield found[1]
        finally:
            server.terminate()
            server.wait()


def post(url: str, body: dict[str, Any], key: str = "") -> Any:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{url}: {error.read().decode(errors='replace')}") from error
