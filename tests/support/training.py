"""Runs Cohort's processes on tiny jobs, and reads what they leave behind."""

import contextlib
import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

from support.job_api import Api
from support.paths import COHORT
from support.reward_servers import is_running, python_environment, wait_until

QUESTIONS = [
    {"prompt": f"What is {n} + {n * n}?" + " Think first." * (n % 3), "answer": str(n + n * n)}
    for n in range(12)
]
_SMALL_JOB = {
    "dataset": {"path": "rows.jsonl"},
    "rewards": [{"builtin": "random"}],
    "lora": {"r": 4, "lora_alpha": 8},
    "max_steps": 2,
    "prompts_per_step": 4,
    "num_generations": 4,
    "max_completion_length": 16,
    "learning_rate": 1e-3,
    "max_staleness": 0,
    "log_completions": True,
    "output_dir": "out",
}
ONE_PROCESS = ("--workers", 0)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_job(folder, model, rows=QUESTIONS, **settings):
    """Writes a small on-policy job and its rows. A setting of None removes a default."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(folder / "rows.jsonl", rows)
    job = {"model": str(model), **_SMALL_JOB, **settings}
    path = folder / "job.yaml"
    path.write_text(json.dumps({k: v for k, v in job.items() if v is not None}, default=str))
    return path


def write_sft_job(folder, model, rows, **settings):
    sampling = dict.fromkeys(["rewards", "num_generations", "max_staleness"])
    return write_job(folder, model, rows, **{"method": "sft", **sampling, **settings})


class Process:
    """A `cohort` command in the background, whose output goes to a file."""

    def __init__(self, log, *arguments, env=None, prefix=(), program=COHORT, **options):
        self._log = Path(log)
        with self._log.open("w") as out:
            self.popen = subprocess.Popen(
                [*prefix, program, *map(str, arguments)],
                env=python_environment(**(env or {})),
                stdout=out,
                stderr=out,
                **options,
            )
        self.pid = self.popen.pid

    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern, seconds=120):
        """Returns the match, once the log has one."""
        wait_until(lambda: self.popen.poll() is not None or re.search(pattern, self.log()), seconds)
        found = re.search(pattern, self.log())
        assert found, self.log()
        return found

    def wait(self, code=0, seconds=240):
        assert self.popen.wait(seconds) == code, self.log()
        return self.log()

    def children(self):
        """The pids of the running children, by their command line."""
        found = {}
        for listing in Path(f"/proc/{self.pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for pid in listing.read_text().split():
                    found[Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")] = int(pid)
        return found

    def child(self, text):
        (pid,) = [pid for line, pid in self.children().items() if text in line]
        return pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        children = self.children().values()
        self.popen.kill()
        self.popen.wait()
        wait_until(lambda: not any(map(is_running, children)))


class Run:
    """An output folder."""

    def __init__(self, folder, log=""):
        self.folder = Path(folder)
        self.log = log

    def _lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_bytes().splitlines()]

    @property
    def metrics(self):
        return self._lines("metrics.jsonl")

    @property
    def evaluations(self):
        return self._lines("eval.jsonl")

    def completions(self, step=None):
        return [line for line in self._lines("completions.jsonl") if step in (None, line["step"])]

    def checkpoint(self, step):
        return self.folder / f"checkpoints/step-{step}"

    @property
    def checkpoints(self):
        names = (re.fullmatch(r"step-(\d+)", n) for n in os.listdir(self.folder / "checkpoints"))
        return sorted(int(name[1]) for name in names if name)

    @property
    def adapter_bytes(self):
        return (self.folder / "adapter/adapter_model.safetensors").read_bytes()


def start_training(job, *flags, device="cpu", **options):
    return Process(job.parent / "train.log", "train", job, "--device", device, *flags, **options)


def train(job, *flags, code=0, **options):
    """Runs `cohort train` to its end, and returns the job's folder `out`."""
    with start_training(job, *flags, **options) as process:
        return Run(job.parent / "out", process.wait(code))


class Service:
    """A learner on loopback with `folder` as its data root, and the workers that are added."""

    def __init__(self, folder, *flags, workers=1, listen="127.0.0.1:0"):
        self.folder = Path(folder)
        self.address = listen
        self.workers = []
        self._flags = flags
        self._processes = contextlib.ExitStack()
        self._started = 0
        try:
            self.start_learner()
            self.api = Api(self.address)
            self._processes.callback(self.api.channel.close)
            for _ in range(workers):
                self.add_worker()
        except BaseException:
            self._processes.close()
            raise

    def _start(self, command, *flags):
        self._started += 1
        log = self.folder / f"{command}-{self._started}.log"
        return self._processes.enter_context(Process(log, command, "--device=cpu", *flags))

    def start_learner(self):
        """Also starts it again, at the same address."""
        folders = (f"--state-dir={self.folder / 'state'}", f"--data-root={self.folder}")
        listen = (f"--listen={self.address}", "--http=127.0.0.1:0")
        self.learner = self._start("learner", *listen, *folders, *self._flags)
        self.address = self.learner.wait_for(r"listening on (\S+)")[1]
        self.http = "http://127.0.0.1:" + self.learner.wait_for(r"/metrics are on port (\d+)")[1]

    def add_worker(self, *flags):
        name = f"--name=worker-{len(self.workers)}"
        self.workers.append(self._start("rollout", f"--learner={self.address}", name, *flags))
        return self.workers[-1]

    def metrics(self):
        with urllib.request.urlopen(self.http + "/metrics", timeout=60) as reply:
            return reply.read().decode()

    def client(self, *arguments, code=0):
        """Runs a client command, and returns its standard output."""
        command = [COHORT, *map(str, arguments), "--server", self.address]
        result = subprocess.run(command, capture_output=True, text=True, timeout=240)
        assert result.returncode == code, result.stdout + result.stderr + self.learner.log()
        return result.stdout

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._processes.close()
