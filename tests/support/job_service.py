"""Submits jobs to a service: a real one, or one whose jobs only follow a script."""

import json
import os
import subprocess
import tempfile

from cohort.v1.job_service_pb2 import Job

from support.job_api import Api
from support.paths import BUILD, COHORT
from support.training import QUESTIONS, Process, Run, write_job

SCRIPTED = BUILD / "test/scripted_learner"


def cohort(*arguments, code=0, program=COHORT, **variables):
    """Runs a command to its end, and checks its exit code."""
    command = [program, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | variables
    )
    assert result.returncode == code, f"{command}:\n{result.stdout}{result.stderr}"
    return result


def small_spec(root, model, rows=QUESTIONS, **settings):
    """write_job's job as the API takes it, with its rows in a new folder of the data root."""
    folder = tempfile.mkdtemp(dir=root)
    defaults = {"dataset": {"path": [f"{folder}/rows.jsonl"]}, "output_dir": None}
    return json.loads(write_job(folder, model, rows, **defaults | settings).read_text())


def submit(service, *arguments, **settings):
    return service.api.SubmitJob(spec=small_spec(service.folder, *arguments, **settings)).id


def finish(service, job_id, state=Job.SUCCEEDED):
    """Returns the job's output, once it has ended in this state."""
    return Run(service.api.await_state(job_id, state).spec.output_dir)


class ScriptedService:
    """The real queue and API over the runner of tests/services/jobs/scripted_learner.cc."""

    def __init__(self, folder, *flags, **variables):
        self.folder = folder
        self.root = folder / "data"
        (self.root / "tiny").mkdir(parents=True)
        (self.root / "train.jsonl").touch()
        self.address = "127.0.0.1:0"
        self._flags, self._variables = flags, variables
        self._started = 0
        self.start()
        self.api = Api(self.address)

    def launch(self, address):
        self._started += 1
        return Process(
            self.folder / f"learner-{self._started}.log",
            *("learner", "--listen", address, "--state-dir", self.folder / "state"),
            *("--data-root", self.root, *self._flags),
            program=SCRIPTED,
            env=self._variables,
        )

    def start(self):
        self.process = self.launch(self.address)
        self.address = self.process.wait_for(r"listening on (\S+)")[1]

    def kill(self):
        self.process.popen.kill()
        self.process.popen.wait()

    def close(self):
        self.kill()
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
        return cohort(*arguments, "--server", self.address, program=SCRIPTED, **options)
