"""Eight jobs of one group a step, together against one after another, in one process.

Each has the shape of `cohort bench small`. Arguments go to `cohort train`. It fails unless
generating is twice as fast together, and the whole is faster too.

With `--beside SECONDS` it times a small job beside a huge one instead, through the service.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import crowded_service

BUILD = Path(os.environ.get("COHORT_BUILD", Path(__file__).resolve().parent.parent / "build"))
COHORT = BUILD / "cohort"
JOBS, STEPS = 8, 2


def measure(folder: Path, at_once: int) -> tuple[float, float]:
    """Returns the seconds that the jobs spent generating, and those of the whole sweep."""
    settings = ["prompts_per_step=1", f"max_steps={STEPS}", f"output_dir=at-once-{at_once}"]
    command = [str(COHORT), "train", str(folder / "job.yaml"), "--json", "--workers=0"]
    command += [f"--set={setting}" for setting in settings]
    command += ["--sweep=seed=" + ",".join(map(str, range(JOBS)))]
    command += [f"--max-concurrent-jobs={at_once}", *sys.argv[1:]]
    began = time.monotonic()
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    whole = time.monotonic() - began
    return sum(job["usage"]["rollout_gpu_seconds"] for job in json.loads(lines[-1])["jobs"]), whole


def main() -> None:
    if sys.argv[1:2] == ["--beside"]:
        sys.exit(not crowded_service.compare(float(sys.argv[2])))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([COHORT, "bench", "small", "--steps=0", "--keep", folder], check=True)
        apart, together = measure(folder, 1), measure(folder, JOBS)
    for i, part in enumerate(("generating", "whole")):
        times = {"one_after_another_s": apart[i], "together_s": together[i]}
        print(json.dumps({"part": part, **times, "speed_up": apart[i] / together[i]}))
    sys.exit(apart[0] < 2 * together[0] or apart[1] <= together[1])


if __name__ == "__main__":
    main()
