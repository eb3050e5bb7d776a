"""Runs Cohort against GPUs that compute nothing, and reads what it asked of them."""

import collections
import json
import struct
import subprocess
from pathlib import Path

from support.paths import BUILD, COHORT
from support.reward_servers import python_environment
from support.training import train

GIB = 2**30
_MOST_CARDS = 8


class StandIn:
    """Cards given as "capability:GiB", as in "86:23.6". Each use needs a folder of its own."""

    def __init__(self, folder, *cards, **variables):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        self.env = {
            "LD_PRELOAD": str(BUILD / "test/stand_in/libcuda.so.1"),
            "STAND_IN_CARDS": ",".join(cards or ["86:23.6"]),
            "STAND_IN_FOLDER": str(self.folder),
            "COHORT_SKIP_KERNEL_CHECK": "1",
            **variables,
        }

    def check_use(self):
        misuses = self.folder / "misuses"
        assert not misuses.exists(), misuses.read_text()

    def train(self, job, *flags, code=0):
        run = train(job, *flags, code=code, device="auto", env=self.env)
        self.check_use()
        return run

    def run(self, *arguments, code=0):
        """Runs any other command."""
        command = [COHORT, *map(str, arguments)]
        environment = python_environment(**self.env)
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == code, result.stdout + result.stderr
        self.check_use()
        return result

    def peak_bytes(self, card=0):
        """Of all processes together, with half a GiB for each one's context."""
        memory = self.folder / "memory"
        return struct.unpack_from(f"{_MOST_CARDS}q", memory.read_bytes())[card]

    @property
    def counts(self):
        """Of the processes that exited by themselves. A kernel counts under its whole name."""
        total = collections.Counter()
        for path in self.folder.glob("*.json"):
            report = json.loads(path.read_text())
            for name, calls in report.pop("kernels"):
                total[name] += calls
            total.update(report)
        return total

    def launches_of(self, text):
        return sum(calls for name, calls in self.counts.items() if text in name)
