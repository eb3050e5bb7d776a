"""The service's processes come, go and freeze while a job runs."""

import contextlib
import json
import queue
import re
import shutil
import signal
import time

import grpc
import pytest
from cohort._channel import default_token
from cohort.v1.job_service_pb2 import Job
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from support.job_api import Api
from support.job_service import finish, submit
from support.reward_servers import StepLimit, closed_port, wait_until
from support.tiny_models import tiny_model
from support.training import Process, Run, Service

ENDLESS = 1_000_000


def warnings_until(service, job_id, text):
    for update in service.api.WatchJob(id=job_id):
        if text in update.event.warning:
            return update.event.warning
    raise AssertionError(update)


def await_more_steps(service, job_id, count=2):
    service.api.await_step(job_id, service.api.GetJob(id=job_id).step + count)


def await_two_workers(service):
    with_adapter = r"cohort_worker_policy_version\{.*\} \d"
    wait_until(lambda: len(re.findall(with_adapter, service.metrics())) == 2)


def check_each_group_once(run):
    """And each from the policy of the step before, so no worker sampled without the adapter."""
    samples = run.completions()
    steps = len(run.metrics)
    assert [line["step"] for line in run.metrics] == list(range(1, steps + 1))
    assert [s["serial"] for s in samples if s["sample"] == 0] == list(range(4 * steps))
    assert all(sample["policy_version"] == sample["step"] - 1 for sample in samples)
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4


def test_the_learner_restarts_under_a_running_worker(tmp_path, tiny):
    flags = (f"--model-dir={tiny()}", "--max-concurrent-jobs=1")
    with (
        StepLimit() as limit,
        Service(tmp_path, *flags, f"--allow-reward={limit.address}") as service,
    ):
        settings = {"rewards": [{"grpc": limit.address}], "max_steps": 24, "save_steps": 3}
        broken, unbroken = (submit(service, tiny(), **settings) for _ in range(2))
        for step, number, code in ((4, signal.SIGKILL, -9), (13, signal.SIGTERM, 0)):
            limit.steps = step + 8
            service.api.await_step(broken, step)
            service.learner.popen.send_signal(number)
            service.learner.wait(code)
            service.start_learner()
        limit.steps = settings["max_steps"]
        result, expected = finish(service, broken), finish(service, unbroken)
        assert service.api.GetJob(id=broken).attempts == 3
    assert result.completions() == expected.completions()
    assert result.adapter_bytes == expected.adapter_bytes


def test_a_job_that_failed_with_the_learner_shows_in_the_next_ones_metrics(tmp_path, tiny):
    def failures():
        gauge = r"^cohort_last_job_failure_timestamp_seconds (\S+)$"
        return [float(value) for value in re.findall(gauge, service.metrics(), re.M)]

    flags = ("--local-worker", f"--model-dir={tiny()}", "--max-crashes=1")
    with Service(tmp_path, *flags, workers=0) as service:
        finish(service, submit(service, tiny()))
        job_id = submit(service, tiny(), max_steps=ENDLESS)
        service.api.await_step(job_id, 1)
        assert failures() == []
        service.learner.popen.kill()
        service.learner.wait(-9)
        service.start_learner()
        assert failures() == [service.api.await_state(job_id, Job.FAILED).end_time.seconds]
        service.api.ResumeJob(id=job_id)
        assert failures() == []


def test_killed_workers_cost_no_deadline_and_new_ones_join(tmp_path, tiny):
    """With -s, this prints how long after each kill two more steps were done."""
    with Service(tmp_path, f"--model-dir={tiny()}", "--heartbeat-timeout=600") as service:
        job_id = submit(service, tiny(), max_steps=ENDLESS)
        for _ in range(3):
            leaving = service.workers[-1]
            service.add_worker().wait_for("connected to")
            await_two_workers(service)
            killed = time.monotonic()
            leaving.popen.kill()
            await_more_steps(service, job_id)
            print(f"training again after {time.monotonic() - killed:.2f} s")
        assert "its connection closed" in warnings_until(service, job_id, "dropped worker-2")
        service.api.CancelJob(id=job_id)
        check_each_group_once(finish(service, job_id, Job.CANCELLED))


def test_a_learner_that_has_lost_its_workers_says_so_and_is_not_stuck(tmp_path, tiny):
    with Service(tmp_path, f"--model-dir={tiny()}") as service:
        job_id = submit(service, tiny(), max_steps=ENDLESS)
        service.api.await_step(job_id, 1)
        service.workers[0].popen.kill()
        service.learner.wait_for(f"{job_id}: dropped worker-0")
        wait_until(lambda: "cohort_jobs_without_workers 1\n" in service.metrics())
        assert "cohort_progress_age_seconds 0\n" in service.metrics()
        service.add_worker()
        wait_until(lambda: "cohort_jobs_without_workers 0\n" in service.metrics())


def test_a_model_that_is_replaced_under_its_job_costs_no_worker(tmp_path, tiny):
    model = shutil.copytree(tiny(), tmp_path / "model")
    other = tiny_model("qwen3", tmp_path / "other", seed=1)
    with Service(tmp_path) as service:
        job_id = submit(service, model, max_steps=ENDLESS)
        service.api.await_step(job_id, 1)
        (other / "model.safetensors").replace(model / "model.safetensors")
        service.workers[0].popen.kill()
        service.add_worker()
        assert "have changed since" in service.api.await_state(job_id, Job.FAILED).error
        finish(service, submit(service, model))


class ScriptedWorker:
    """Speaks the workers' protocol, which it learns by reflection."""

    def __init__(self, channel, name, protocol=4):
        pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        work = pool.FindServiceByName("cohort.v1.RolloutService").methods_by_name["Work"]
        self._message, reply = map(
            message_factory.GetMessageClass, (work.input_type, work.output_type)
        )
        self._outbox = queue.Queue()
        call = channel.stream_stream(
            "/cohort.v1.RolloutService/Work", self._message.SerializeToString, reply.FromString
        )
        self._inbox = call(
            iter(self._outbox.get, None),
            timeout=120,
            metadata=[("authorization", f"Bearer {default_token()}")],
        )
        self.send(hello={"protocol": protocol, "name": name, "device": "cpu"})

    def send(self, **fields):
        self._outbox.put(json_format.ParseDict(fields, self._message()))

    def receive(self, kind):
        for message in self._inbox:
            if message.HasField(kind):
                return message
            self.send(heartbeat={})
        raise AssertionError("the stream ended")

    def dismissal(self):
        """The stream's error, which must come before any prompt."""
        with pytest.raises(grpc.RpcError) as error:
            self.receive("assignments")
        self._outbox.put(None)
        return error.value.details()


def test_workers_that_are_frozen_mute_or_different_are_dropped_by_name(tmp_path, tiny):
    with Service(tmp_path, f"--model-dir={tiny()}", "--heartbeat-timeout=3", workers=2) as service:
        channel = service.api.channel
        assert "protocol 99" in ScriptedWorker(channel, "newer", protocol=99).dismissal()
        refusal = ScriptedWorker(channel, "older", protocol=3).dismissal()
        assert "Cohort 0.2.0 or earlier with protocol 3, and the learner 0." in refusal
        state = finish(service, submit(service, tiny())).checkpoint(2) / "state.json"
        fingerprint = int(json.loads(state.read_text())["model_fingerprint"])

        job_id = submit(service, tiny(), max_steps=ENDLESS)
        for name, own, cause in (
            ("other", fingerprint ^ 1, "other base weights"),
            ("mute", fingerprint, "did not confirm the adapter"),
        ):
            worker = ScriptedWorker(channel, name)
            worker.send(run=worker.receive("start").run, ready={"fingerprint": own, "capacity": 4})
            assert cause in worker.dismissal()
            assert cause in warnings_until(service, job_id, f"dropped {name}")

        await_two_workers(service)
        frozen, other = service.workers
        frozen.popen.send_signal(signal.SIGSTOP)
        assert "silent for 3s" in warnings_until(service, job_id, "dropped worker-0")
        # It wakes with work that is long done, and must then carry the job alone.
        frozen.popen.send_signal(signal.SIGCONT)
        other.popen.kill()
        await_more_steps(service, job_id, 3)
        service.api.CancelJob(id=job_id)
        check_each_group_once(finish(service, job_id, Job.CANCELLED))


class Ranks:
    """Two learner ranks with torchrun's variables, at addresses known before they start."""

    def __init__(self, folder, model, address, master):
        self.folder, self.address = folder, address
        self._place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": master.split(":")[1]}
        self._flags = (
            f"--state-dir={folder}/state",
            f"--data-root={folder}",
            f"--model-dir={model}",
        )
        self.api = Api(self.address)

    def start(self, rank):
        flags = ("--device=cpu", f"--listen={self.address}", "--heartbeat-timeout=3", *self._flags)
        env = self._place | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
        return Process(self.folder / f"rank-{rank}.log", "learner", *flags, env=env)


@pytest.fixture
def ranks(tmp_path, tiny):
    with closed_port() as address, closed_port() as master:
        yield Ranks(tmp_path, tiny(), address, master)


def test_a_lost_rank_ends_the_other_and_the_job_goes_on_after_a_restart(tmp_path, tiny, ranks):
    rollout = ("rollout", "--device=cpu", f"--learner={ranks.address}", "--heartbeat-timeout=3")
    with (
        Process(tmp_path / "worker.log", *rollout) as worker,
        contextlib.closing(ranks.api.channel),
    ):
        worker.wait_for("waiting for the learner")
        with ranks.start(1) as follower, ranks.start(0) as leader:
            job_id = submit(ranks, tiny(), max_steps=ENDLESS, save_steps=2)
            ranks.api.await_step(job_id, 3)
            follower.popen.kill()
            assert "learner rank 1 was lost" in leader.wait(1, seconds=60)
        with ranks.start(0) as leader, ranks.start(1) as follower:
            await_more_steps(ranks, job_id)
            leader.popen.send_signal(signal.SIGSTOP)
            assert "learner rank 0 was lost" in follower.wait(1, seconds=60)
        with ranks.start(0) as leader, ranks.start(1) as follower:
            await_more_steps(ranks, job_id)
            output = ranks.api.GetJob(id=job_id).spec.output_dir
            for process in (follower, leader):
                process.popen.terminate()
            leader.wait(seconds=20)
            follower.wait(seconds=20)
    run = Run(output)
    check_each_group_once(run)
    assert run.checkpoints[-1] == len(run.metrics)
