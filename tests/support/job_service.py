"""Starts a job service's processes, and calls its API through grpcio."""

import json
import os
import re
import signal
import subprocess

import grpc
from cohort.v1 import job_service_pb2 as api
from google.protobuf import json_format, message_factory

from support.paths import BUILD, COHORT
from support.reward_servers import wait_until

FINISHED = (api.Job.SUCCEEDED, api.Job.FAILED, api.Job.CANCELLED)


def environment(**variables):
    """This process's, without the variables that would point a client elsewhere."""
    theirs = ("COHORT_SERVER", "COHORT_TOKEN", "COHORT_TLS_CA")
    return {k: v for k, v in os.environ.items() if k not in theirs} | variables


def cohort(*arguments, code=0, **variables):
    """Runs a command to its end, and checks its exit code."""
    command = [COHORT, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=environment(**variables)
    )
    assert result.returncode == code, f"{command}:\n{result.stdout}{result.stderr}"
    return result


class Process:
    """A program that goes on in the background, with its output in a file."""

    def __init__(self, log, *command, **variables):
        self._log = log
        with log.open("ab") as output:
            self._start = output.tell()
            self.popen = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment(**variables),
            )

    def log(self):
        return self._log.read_bytes()[self._start :].decode(errors="replace")

    def running(self):
        return self.popen.poll() is None

    def await_line(self, pattern, seconds=90):
        wait_until(lambda: not self.running() or re.search(pattern, self.log()), seconds)
        found = re.search(pattern, self.log())
        assert found, self.log()
        return found

    def await_address(self):
        return self.await_line(r"listening on ([\d.]+:\d+)")[1]

    def wait(self, seconds=60):
        return self.popen.wait(seconds)

    def send(self, number):
        self.popen.send_signal(number)

    def stop(self):
        """Returns the exit code after SIGTERM."""
        self.send(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Api:
    """Each method of JobService, with its request's fields as keyword arguments."""

    def __init__(self, address, timeout=60):
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 200),
        ]
        self.channel = grpc.insecure_channel(address, options)
        self._timeout = timeout

    def __getattr__(self, name):
        method = api.DESCRIPTOR.services_by_name["JobService"].methods_by_name[name]
        request, reply = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        make = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        call = make(f"/cohort.v1.JobService/{name}", request.SerializeToString, reply.FromString)
        return lambda **fields: call(
            json_format.ParseDict(fields, request()), self._timeout, wait_for_ready=True
        )

    def await_step(self, job_id, step):
        def reached():
            job = self.GetJob(id=job_id)
            assert job.step >= step or job.state not in FINISHED, job
            return job.step >= step

        wait_until(reached, self._timeout)

    def await_state(self, job_id, *states):
        wait_until(lambda: self.GetJob(id=job_id).state in (*states, *FINISHED), self._timeout)
        job = self.GetJob(id=job_id)
        assert job.state in states, job
        return job


class ScriptedService:
    """The real queue and API over the runner of tests/services/jobs/scripted_learner.cc."""

    def __init__(self, folder, *flags, **variables):
        self.folder = folder
        self.root = folder / "data"
        (self.root / "tiny").mkdir(parents=True)
        (self.root / "train.jsonl").touch()
        self.address = "127.0.0.1:0"
        self._flags, self._variables = flags, variables
        self.start()
        self.api = Api(self.address)

    def launch(self, address):
        return Process(
            self.folder / "learner.log",
            *(BUILD / "test/scripted_learner", "learner", "--listen", address),
            *("--state-dir", self.folder / "state", "--data-root", self.root, *self._flags),
            **self._variables,
        )

    def start(self):
        self.process = self.launch(self.address)
        self.address = self.process.await_address()

    def close(self):
        self.process.kill()
        self.api.channel.close()

    @staticmethod
    def spec(script="succeed", **settings):
        dataset = {"path": ["train.jsonl"], "system_prompt": script}
        rewards = [{"builtin": "exact_match"}]
        return {"model": "tiny", "dataset": dataset, "rewards": rewards, "max_steps": 3} | settings

    def job_file(self, script="succeed", **settings):
        path = self.folder / "job.json"
        path.write_text(json.dumps(self.spec(script, **settings)))
        return path

    def submit(self, script="succeed", **settings):
        """Returns the job's id, and for one that holds, only once it does."""
        job_id = self.api.SubmitJob(spec=self.spec(script, **settings)).id
        if script == "hold":
            self.api.await_step(job_id, 1)
        return job_id

    def release(self):
        (self.root / "release").touch()

    def run(self, *arguments, **options):
        return cohort(*arguments, "--server", self.address, **options)
