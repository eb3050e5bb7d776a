"""Two colocated processes on one job, against two jobs of one process that run side by side.

Each process has one thread and the work of `cohort bench small`. It fails below 85%.
"""

import json
import subprocess
import sys
from pathlib import Path

COHORT = Path(__file__).resolve().parent.parent / "build/cohort"
TARGET = 0.85


def tokens_per_second(*runs: list[str]) -> float:
    """Of all the runs together."""
    command = [
        str(COHORT),
        "bench",
        "small",
        "--device=cpu",
        "--threads=1",
        "--json",
        *sys.argv[1:],
    ]
    started = [subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) for flags in runs]
    return float(sum(json.loads(run.communicate()[0])["tokens_per_s"] for run in started))


def main() -> None:
    apart = tokens_per_second(["--workers=0"], ["--workers=0"])
    together = tokens_per_second(["--colocate", "--learners=2", "--set=prompts_per_step=8"])
    print(json.dumps({"independent": apart, "colocated": together, "ratio": together / apart}))
    sys.exit(together < TARGET * apart)


if __name__ == "__main__":
    main()
