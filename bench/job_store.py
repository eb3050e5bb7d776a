"""Times the job API of a real learner with 1,000 jobs in its store, and with 10,000.

It has no worker, so its first job waits, and the others are cancelled but for one in twenty. It
fails if a call takes over twice as long with the larger store. Run it with python/src on the path.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cohort
import grpc
from cohort.v1 import job_service_pb2 as api
from run_job import ROOT, serving

COHORT = ROOT / "build/cohort"
TIMED_CALLS = 100


def median_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(TIMED_CALLS):
        began = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def measure(address: str, job: dict[str, object]) -> list[dict[str, float]]:
    def listing(*states: str) -> Callable[[], object]:
        request = api.ListJobsRequest(states=states).SerializeToString()
        call: Any = channel.unary_unary("/cohort.v1.JobService/ListJobs")
        return lambda: call(request)

    results, stored = [], 0
    with cohort.Client(address, token="") as client, grpc.insecure_channel(address) as channel:
        for size in (1_000, 10_000):
            for number in range(stored, size):
                submitted = client.submit(job, sweep=f"sweep-{number // 10}")
                if number % 20:
                    client.cancel(submitted)
            stored = size + TIMED_CALLS
            calls = {
                "list": listing(),
                "list_by_states": listing("QUEUED", "CANCELLED"),
                "list_a_sweep": lambda: client.jobs(sweep="sweep-3"),
                "submit": lambda: client.submit(job),
            }
            results.append({name: median_ms(call) for name, call in calls.items()})
    return results


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([COHORT, "bench", "small", "--steps=0", "--keep", folder], check=True)
        flags = ["--insecure", "--listen=127.0.0.1:0", "--max-requests-per-second=100000"]
        flags += [f"--state-dir={folder}/state", f"--data-root={folder}", "--max-concurrent-jobs=1"]
        with serving(COHORT, "learner", *flags, ready=r"listening on (\S+)\n") as address:
            with cohort.Client(address, token="") as client:
                job = client.validate(folder / "job.yaml") | {"output_dir": ""}
            small, large = measure(address, job)
    for call in small:
        times = {"ms_at_1000": small[call], "ms_at_10000": large[call]}
        print(json.dumps({"call": call, **times, "ratio": large[call] / small[call]}))
    sys.exit(any(large[call] > 2 * small[call] for call in small))


if __name__ == "__main__":
    main()
