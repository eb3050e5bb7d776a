"""Runs Cohort on simulated GPUs or on real ones, and reads what it asked of them."""

import collections
import json
import struct
import subprocess
from pathlib import Path

import pytest

from support.paths import BUILD, COHORT
from support.reward_servers import python_environment
from support.training import train

GIB = 2**30
LIBRARIES = BUILD / "test/sim_gpu"
_MOST_CARDS = 8


class Gpus:
    """This machine's. Each use needs a folder of its own, so it remembers no other's kernels."""

    def __init__(self, folder, count, **variables):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        self.count = count
        self.env = {"COHORT_CACHE_DIR": str(self.folder / "cache"), **variables}

    def check_use(self):
        faults = self.folder / "faults"
        assert not faults.exists(), faults.read_text()

    def place(self, learners, workers=0):
        """The flags for a process for each, which share GPUs if there are too few."""
        gpus = [str(index % self.count) for index in range(learners + workers)]
        rollout = ["--rollout-gpus", ",".join(gpus[learners:])] if workers else ["--colocate"]
        return ["--learner-gpus", ",".join(gpus[:learners]), *rollout]

    def train(self, job, *flags, code=0, device="auto"):
        run = train(job, *flags, code=code, device=device, env=self.env)
        self.check_use()
        return run

    def run(self, *arguments, code=0, program=COHORT):
        """Runs any other command."""
        command = [program, *map(str, arguments)]
        environment = python_environment(**self.env)
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == code, result.stdout + result.stderr
        self.check_use()
        return result


class SimGpus(Gpus):
    """Cards given as "capability:GiB", as in "86:23.6". docs/simulated-gpu.md has the variables."""

    def __init__(self, folder, *cards, **variables):
        if not LIBRARIES.exists():
            pytest.skip("this build has no simulated GPU")
        cards = cards or ["86:23.6"]
        settings = {
            "LD_PRELOAD": str(LIBRARIES / "libcuda.so.1"),
            "SIM_GPU_CARDS": ",".join(cards),
            "SIM_GPU_FOLDER": str(folder),
        }
        super().__init__(folder, len(cards), **settings | variables)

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
            total.update(report.pop("kernels"))
            total.update(report.pop("effort"))
            total.update(report)
        return total

    def launches_of(self, text):
        return sum(calls for name, calls in self.counts.items() if text in name)


class DryGpus(SimGpus):
    """Simulated cards without values, for counts and memory at any size."""

    def __init__(self, folder, *cards, **variables):
        dry = {"SIM_GPU_VALUES": "0", "SIM_GPU_LATE": "0", "COHORT_SKIP_KERNEL_CHECK": "1"}
        super().__init__(folder, *cards, **dry | variables)
