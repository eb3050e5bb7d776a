"""A split model when a shard dies or freezes, or the job is stopped or wrong."""

import os
import re
import signal

import pytest
from cohort.v1.job_service_pb2 import Job
from support.job_service import cohort, finish, submit
from support.reward_servers import StepLimit, is_running
from support.training import (
    Run,
    Service,
    start_training,
    write_job,
)


@pytest.mark.parametrize(
    ("flags", "victim", "number", "words"),
    [
        (["--colocate"], "--rank=1", signal.SIGKILL, "learner rank 1 was (lost|ended)"),
        (["--colocate"], "--rank=1", signal.SIGSTOP, "learner rank 1 was (lost|ended)"),
        ([], "--rank=1", signal.SIGKILL, "learner rank 1 was (lost|ended)"),
        ([], "worker 1", signal.SIGKILL, "worker 1 was ended by signal 9, and no worker is left"),
        ([], "worker 0", signal.SIGKILL, "worker 0 was ended by signal 9, and no worker is left"),
    ],
)
def test_a_lost_shard_is_named(tmp_path, tiny, flags, victim, number, words):
    job = write_job(tmp_path, tiny(), max_steps=100_000, tensor_parallel_size=2)
    with start_training(job, "--heartbeat-timeout=2", *flags) as process:
        process.wait_for(r"step +2/")
        children = process.children().values()
        os.kill(process.child(victim), number)
        assert re.search(f"error: {words}", process.wait(1, seconds=60))
    assert not any(map(is_running, children))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_another_worker_goes_on_for_one_that_lost_a_shard(tmp_path, tiny, number):
    with StepLimit(8) as limit:
        rewards = [{"grpc": limit.address}]
        job = write_job(tmp_path, tiny(), max_steps=12, tensor_parallel_size=2, rewards=rewards)
        with start_training(job, "--workers=2", "--heartbeat-timeout=2") as process:
            process.wait_for(r"step +2/")
            os.kill(process.child("worker 3"), number)
            limit.steps = 12
            assert "worker 3" in process.wait()
    samples = Run(tmp_path / "out").completions()
    assert [line["serial"] for line in samples if line["sample"] == 0] == list(range(48))


def test_an_interrupt_saves(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), max_steps=100_000, save_steps=0, tensor_parallel_size=2)
    with start_training(job, "--colocate") as process:
        process.wait_for(r"step +2/")
        process.popen.send_signal(signal.SIGINT)
        process.wait(1)
    assert Run(tmp_path / "out").checkpoints == [len(Run(tmp_path / "out").metrics)]


def test_a_size_that_cannot_be_is_refused(tmp_path, tiny):
    refusal = cohort("check", write_job(tmp_path, tiny(), tensor_parallel_size=3), code=2).stderr
    assert "does not divide the model's 4 attention heads. It can be 1, 2, 4." in refusal
    with Service(tmp_path, "--colocate", f"--model-dir={tiny()}", workers=0) as service:
        job_id = submit(service, tiny(), tensor_parallel_size=2)
        assert "the 1 learner rank" in service.api.await_state(job_id, Job.FAILED).error
        assert len(finish(service, submit(service, tiny())).metrics) == 2
