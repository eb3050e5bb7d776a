"""A worker is lost while the learner's NCCL broadcast to it is under way.

With one prompt a step, worker 0 gets all the work and worker 1 only the adapters. So once worker 1
is frozen, the next broadcast to it is the one thing that can hold the job up.
"""

import contextlib
import os
import signal
import time

import pytest
from support.reward_servers import wait_until
from support.training import start_training, write_job

HEARTBEAT = 10
RECOVERY = 5


class Job:
    def __init__(self, process, folder):
        self.process = process
        self.worker = process.child("worker 1")
        self._metrics = folder / "out/metrics.jsonl"

    def steps(self):
        return self._metrics.read_bytes().count(b"\n")

    def assert_goes_on(self, within):
        began, steps = time.monotonic(), self.steps()
        wait_until(lambda: self.steps() >= steps + 2)  # The second step has its own broadcast.
        assert time.monotonic() - began < within
        dropped = self.process.wait_for(r"dropped worker 1: .*")[0]
        assert "prompts go to" not in dropped
        assert "dropped worker 0" not in self.process.log()


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def stuck(request, tmp_path, tiny, gpus):
    """A job that has been waiting in a broadcast for up to three seconds."""
    # 17 MB of adapter is more than NCCL's buffers hold, so the sender's kernel has to wait.
    settings = {"lora": {"r": 2048}, "prompts_per_step": 1, "max_completion_length": 2}
    job = write_job(tmp_path, tiny(), max_steps=100_000, save_steps=0, **settings)
    cards = gpus(request.param + 2)
    flags = [*cards.place(request.param, 2), "--heartbeat-timeout", HEARTBEAT]
    with start_training(job, *flags, device="cuda", env=cards.env) as process:
        process.wait_for(r"step +3/")
        running = Job(process, tmp_path)
        os.kill(running.worker, signal.SIGSTOP)
        time.sleep(2)
        steps = running.steps()
        time.sleep(1)
        assert running.steps() == steps
        yield running
        with contextlib.suppress(ProcessLookupError):
            os.kill(running.worker, signal.SIGKILL)
    cards.check_use()


def test_training_goes_on_soon_after_a_kill(stuck):
    os.kill(stuck.worker, signal.SIGKILL)
    stuck.assert_goes_on(within=RECOVERY)


def test_a_frozen_worker_costs_only_its_deadline(stuck):
    stuck.assert_goes_on(within=HEARTBEAT - 3 + RECOVERY)
