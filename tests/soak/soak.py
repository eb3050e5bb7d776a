"""Applies seeded random faults to a service with a queue of jobs. test_soak.py starts this.

Usage: soak.py FOLDER MODEL FAULTS SEED
"""

import contextlib
import itertools
import json
import random
import re
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from cohort.v1.job_service_pb2 import Job
from safetensors.numpy import load
from soak.hosts import Host, make_network, run
from support.job_api import Api
from support.job_service import small_spec
from support.reward_servers import wait_until
from support.training import Run

LEADER, REWARDS = "10.0.0.10", "10.0.0.30"
HEARTBEAT = 2
# A stretch that the others sit out, and one after which they give the process up.
DURATIONS = (0.5, HEARTBEAT + 1.5)
HANG_SECONDS = 120
STEPS, PROMPTS = 12, 4
# A job may stop for these, and is then resumed as its owner would resume it.
EXPECTED_FAILURES = "No space left|disk is full"


class Soak:
    def __init__(self, folder, model):
        self.disk, logs = folder / "disk", folder / "logs"
        self.disk.mkdir()
        logs.mkdir()
        make_network()
        run(f"mount -t tmpfs -o size=512m none {self.disk}")
        reward = {"http": f"http://{REWARDS}:5000/", "timeout_seconds": 1, "max_retries": 30}
        settings = {"max_steps": STEPS, "save_steps": 3, "save_total_limit": 2}
        settings |= {"max_completion_length": 4}
        spec = small_spec(self.disk, model, rewards=[reward], prompts_per_step=PROMPTS, **settings)
        agent = shutil.copy(Path(__file__).with_name("agent.py"), self.disk)
        episodes = {"agent": {"python": f"{agent}:run", "processes": 1}, "num_generations": 2}
        episodes |= {"max_prompt_length": 200, "max_completion_length": 100}
        other = {"lora": {"r": 8, "target_modules": ["v_proj", "up_proj"]}, "seed": 3}
        split, ahead = {"tensor_parallel_size": 2}, {"max_staleness": 2}
        # Jobs take these in turn. Those that are not split run at once.
        kinds = [{}, episodes, other, ahead, split, {}, other, ahead, other | ahead, split | ahead]
        self.specs = [spec | kind for kind in kinds]

        common = ("--device=cpu", "--insecure", f"--heartbeat-timeout={HEARTBEAT}")
        learner = (
            *("learner", *common, f"--listen={LEADER}:7000", "--max-crashes=1000"),
            *(f"--state-dir={self.disk}/state", f"--data-root={self.disk}", f"--model-dir={model}"),
            *(f"--allow-reward={REWARDS}:5000", "--world-size=2", f"--master-addr={LEADER}"),
            *("--colocate", "--allow-python-rewards", f"--python={sys.executable}"),
        )
        worker = ("rollout", *common, f"--learner={LEADER}:7000")
        self.ranks = [
            Host(f"rank{i}", f"10.0.0.1{i}", logs, *learner, f"--rank={i}") for i in (0, 1)
        ]
        self.workers = [Host(f"worker{i}", f"10.0.0.2{i}", logs, *worker) for i in (0, 1)]
        scorer = (Path(__file__).with_name("scorer.py"), REWARDS, 5000)
        self.rewards = Host("rewards", REWARDS, logs, *scorer, program=sys.executable)
        self.hosts = [*self.ranks, *self.workers, self.rewards]
        threading.Thread(target=self._supervise, daemon=True).start()

        self.api = Api(f"{LEADER}:7000", timeout=5)
        self.acknowledged = {}  # The jobs that are not yet checked and deleted, with their specs.
        self.checked = set()
        self.submitted = self.most_at_once = 0
        self.undisturbed = {}
        self.resumed = 0

    def _supervise(self):
        while True:
            for host in self.hosts:
                host.revive()
            time.sleep(0.1)

    def tend(self, waiting):
        """Keeps `waiting` jobs unfinished. Returns the steps trained, or None without an answer."""
        try:
            jobs = self.api.ListJobs(page_size=200).jobs
            assert set(self.acknowledged) <= {job.id for job in jobs}, "a job was lost"
            self.most_at_once = max(self.most_at_once, sum(j.state == Job.RUNNING for j in jobs))
            for job in jobs:
                if job.state == Job.FAILED:
                    assert re.search(EXPECTED_FAILURES, job.error), job.error
                    self.api.ResumeJob(id=job.id)
                    self.resumed += 1
                if job.state == Job.SUCCEEDED and job.id in self.acknowledged:
                    self.check_job(job, self.acknowledged.pop(job.id))
                    self.checked.add(job.id)
                if job.id in self.checked:
                    self.api.DeleteJob(id=job.id, output=True)
            if len(self.acknowledged) < waiting:
                spec = self.specs[self.submitted % len(self.specs)]
                job = self.api.SubmitJob(spec=spec, request_id=str(self.submitted))
                self.acknowledged[job.id] = spec
                self.submitted += 1
            return STEPS * len(self.checked) + sum(j.step for j in jobs if j.id not in self.checked)
        except grpc.RpcError as error:
            if error.code().name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
                raise
            return None

    def await_progress(self):
        """Returns once two more steps have been trained, of which one may have been under way."""
        least = float("inf")

        def moved():
            nonlocal least
            time.sleep(0.05)
            steps = self.tend(waiting=4)
            least = least if steps is None else min(least, steps)
            return steps is not None and steps >= least + 2

        wait_until(moved, HANG_SECONDS)

    def drain(self):
        def done():
            time.sleep(0.1)
            return self.tend(0) is not None and not self.acknowledged

        wait_until(done, HANG_SECONDS)

    def strike(self, kind, host, seconds):
        if kind == "fill":
            with contextlib.suppress(OSError), (self.disk / "ballast").open("wb", 0) as ballast:
                while ballast.write(bytes(1 << 20)):
                    pass
            time.sleep(seconds)
            (self.disk / "ballast").unlink()
        elif kind == "cut":
            host.connect(False)
            time.sleep(seconds)
            host.connect(True)
        else:
            host.signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            time.sleep(seconds)
            host.signal(signal.SIGCONT)

    def check_job(self, job, spec):
        """The first of each kind runs before any fault, and the later ones must equal it."""
        output = Run(job.spec.output_dir)
        assert [line["step"] for line in output.metrics] == list(range(1, STEPS + 1)), job.id
        samples = output.completions()
        serials = [sample["serial"] for sample in samples if sample["sample"] == 0]
        assert serials == list(range(STEPS * PROMPTS)), job.id
        assert all(sample["reward"] is not None for sample in samples), job.id
        state = json.loads((output.checkpoint(STEPS) / "state.json").read_text())
        assert int(state["updates"]) == STEPS, job.id
        if spec["max_staleness"] > 0:
            return
        tokens = [sample["completion_ids"] for sample in samples]
        adapter = load(output.adapter_bytes)
        first = self.undisturbed.setdefault(json.dumps(spec), (tokens, adapter))
        assert tokens == first[0], job.id
        # Rounding depends on which samples are computed together, and so on the neighbours.
        difference = max(abs(adapter[name] - first[1][name]).max() for name in adapter)
        assert difference < 1e-4, (job.id, difference)


def shuffled_forever(items, rng):
    while True:
        yield from rng.sample(items, len(items))


def growth(readings):
    """Compares the least use in the second and in the last quarter of one process's life."""
    life = max((list(group) for _, group in itertools.groupby(readings, lambda r: r[0])), key=len)
    quarter = len(life) // 4
    if quarter < 5:
        return None
    parts = (life[quarter : 2 * quarter], life[-quarter:])
    result = {key: [min(use[key] for _, use in part) for part in parts] for key in life[0][1]}
    for key, (early, late) in result.items():
        assert late <= 1.05 * early + 8, f"{key} grew from {early} to {late}"
    return result | {"readings": len(life)}


def main(folder, model, faults, seed):
    began, rng = time.monotonic(), random.Random(seed)
    soak = Soak(folder, model)
    wait_until(lambda: soak.tend(2) is not None and soak.submitted >= 5, HANG_SECONDS)
    soak.drain()

    def deck(hosts):
        return [(kind, host) for kind in ("kill", "freeze", "cut") for host in hosts]

    # Only a process that lives long can show a leak, so the first half spares the ranks and the
    # second never kills the first worker.
    others = [("fill", None), *deck([soak.workers[1], soak.rewards])]
    halves = [
        (soak.ranks[0], others + deck(soak.workers[:1])),
        (soak.workers[0], others + 2 * deck(soak.ranks)),
    ]
    applied, slowest, usage = Counter(), 0.0, {}
    for (spared, choices), count in zip(halves, (faults // 2, faults - faults // 2), strict=True):
        readings = []
        cards = shuffled_forever(choices, rng)
        while count > 0:
            # Up to three strike at once, on different hosts.
            drawn = itertools.islice(cards, min(rng.randint(1, 3), count))
            strikes = {host: kind for kind, host in drawn}
            count -= len(strikes)
            lengths = [0 if kind == "kill" else rng.choice(DURATIONS) for kind in strikes.values()]
            for (host, kind), seconds in zip(strikes.items(), lengths, strict=True):
                name = host.name if host else "disk"
                print(f"{applied.total() + 1}: {kind} {name} for {seconds} s")
                applied[f"{kind} {name.rstrip('01')}"] += 1
            time.sleep(rng.uniform(0, 0.3))
            with ThreadPoolExecutor() as pool:
                list(pool.map(soak.strike, strikes.values(), strikes, lengths))
            # Sometimes the next fault strikes while the service is still recovering.
            if rng.random() < 0.75:
                healed = time.monotonic()
                soak.await_progress()
                slowest = max(slowest, time.monotonic() - healed)
            with contextlib.suppress(OSError):
                readings.append((spared.starts, spared.usage()))
        soak.await_progress()
        usage[spared.name] = growth(readings) if readings else None

    soak.drain()
    assert len(soak.checked) == soak.submitted and soak.most_at_once > 1
    for host in soak.hosts:
        assert set(host.exit_codes) <= {1, -signal.SIGKILL}, (host.name, host.exit_codes)
    report = {
        "faults": dict(sorted(applied.items())),
        "jobs": soak.submitted,
        "most_at_once": soak.most_at_once,
        "resumed_after_a_full_disk": soak.resumed,
        "starts": {host.name: host.starts for host in soak.hosts},
        "slowest_recovery_s": round(slowest, 1),
        "usage": usage,
        "seconds": round(time.monotonic() - began),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
