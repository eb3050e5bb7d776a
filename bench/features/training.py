"""Jobs, through `cohort train`, the Python trainers and the service."""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cohort
import transformers
from run_job import ENVIRONMENT, run, serving

from features.feature import Feature, Measure, timed
from features.inputs import USER_CODE, Inputs, Job
from features.user_code import Shop

MakeJob = Callable[[Inputs, int], Job]


def grpo(inputs: Inputs, steps: int) -> Job:
    return {
        "method": "grpo",
        "model": inputs.model("qwen3"),
        "dataset": inputs.rows(200),
        "rewards": [{"python": f"{USER_CODE}:reward"}],
        "max_steps": steps,
        "prompts_per_step": 2,
        "num_generations": 4,
        "max_completion_length": 16,
    }


def sft(inputs: Inputs, steps: int) -> Job:
    job = {"method": "sft", "model": inputs.model("llama"), "max_steps": steps}
    return job | {"dataset": inputs.rows(200, answers=True), "prompts_per_step": 4}


def distill(inputs: Inputs, steps: int) -> Job:
    job = grpo(inputs, steps) | {"method": "distill", "rewards": [], "model": inputs.model("llama")}
    teacher = {"model": inputs.model("llama", 12)}
    return job | {"teacher": teacher, "prompts_per_step": 4, "num_generations": 1}


def images(inputs: Inputs, steps: int) -> Job:
    rows = inputs.rows(2 * steps, answers=True, images=True)
    job = {"model": inputs.model("qwen3-vl"), "dataset": rows, "prompts_per_step": 2}
    return sft(inputs, steps) | job


def deep(inputs: Inputs, layers: int) -> Job:
    least = {"prompts_per_step": 1, "num_generations": 2, "max_completion_length": 2}
    return grpo(inputs, 1) | least | {"model": inputs.model("qwen2", layers)}


def many_rows(inputs: Inputs, rows: int) -> Job:
    return sft(inputs, 1) | {"dataset": inputs.rows(rows, answers=True)}


def environment(inputs: Inputs, steps: int) -> Job:
    return grpo(inputs, steps) | {"environment": {"python": f"{USER_CODE}:Shop"}}


def schema_alone(inputs: Inputs, steps: int) -> Job:
    """A random model calls no tool, so this does the arithmetic of `environment`."""
    schema = json.dumps(transformers.utils.get_json_schema(Shop().price))
    return grpo(inputs, steps) | {"dataset": inputs.rows(200) | {"system_prompt": schema}}


def agent(inputs: Inputs, turns: int, tokens: int = 8) -> Job:
    rows = inputs.scratch() / "rows.jsonl"
    prompts = ([{"role": "user", "content": inputs.text(seed, 54)}] for seed in range(2))
    lines = (json.dumps({"prompt": prompt, "turns": turns, "tokens": tokens}) for prompt in prompts)
    rows.write_text("\n".join(lines))
    job = {"dataset": {"path": str(rows)}, "agent": {"python": f"{USER_CODE}:agent"}, "rewards": []}
    return grpo(inputs, 1) | job | {"max_completion_length": 1024}


def event_times(inputs: Inputs, job_file: Path, *flags: str) -> dict[str, list[float]]:
    """Trains, and returns when each kind of event came, and the `end`, from the command's start."""
    times: dict[str, list[float]] = {}
    command = [str(inputs.cohort), "train", str(job_file), "--json", *flags]
    log = job_file.with_name("log")
    began = time.perf_counter()
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=errors) as job,
    ):
        for line in job.stdout or []:
            times.setdefault(next(iter(json.loads(line))), []).append(time.perf_counter() - began)
    if job.returncode != 0:
        sys.exit(log.read_text())
    return times | {"end": [time.perf_counter() - began]}


def until(event: str, make: MakeJob) -> Measure:
    return lambda inputs, size: event_times(inputs, inputs.job_file(make(inputs, size)))[event][0]


class Script(NamedTuple):
    whole: float
    after_imports: float


@functools.cache
def script(library: str, make: MakeJob, inputs: Inputs, size: int) -> Script:
    job_file = inputs.job_file(make(inputs, size))
    path = f"{inputs.cohort.parent}{os.pathsep}{os.environ['PATH']}"
    began = time.perf_counter()
    result = run(sys.executable, "-m", "features.script", library, job_file, PATH=path)
    return Script(time.perf_counter() - began, float(result.stdout.splitlines()[-1]))


def whole_script(library: str, make: MakeJob) -> Measure:
    return lambda inputs, size: script(library, make, inputs, size).whole


def against_trl(key: str, title: str, small: int, make: MakeJob, event: str = "end") -> Feature:
    def trl(inputs: Inputs, size: int) -> float:
        return script("trl", make, inputs, size).after_imports

    return Feature(key, title, small, until(event, make), "TRL", trl)


def trainer(key: str, title: str, small: int, make: MakeJob) -> Feature:
    ours, theirs = whole_script("cohort", make), whole_script("trl", make)
    return Feature(key, title, small, ours, "TRL with imports", theirs)


class Checkpoint(NamedTuple):
    start: float
    save: float
    resume: float
    copy: float


def synced_copy(source: str, target: str) -> None:
    with open(shutil.copyfile(source, target)) as file:
        os.fsync(file.fileno())


@functools.cache
def checkpoint(inputs: Inputs, rank: int) -> Checkpoint:
    job = {"model": inputs.model("qwen2", 20), "lora": {"r": rank}, "prompts_per_step": 1}
    job_file = inputs.job_file(sft(inputs, 1) | job)
    first = event_times(inputs, job_file)
    saved = job_file.parent / "out/checkpoints/step-1"
    copy = timed(lambda: shutil.copytree(saved, inputs.scratch() / "1", copy_function=synced_copy))
    resumed = event_times(inputs, job_file, "--set=max_steps=2")
    start = first["step"][0]
    return Checkpoint(start, first["checkpoint"][0] - start, resumed["step"][0], copy)


def of_checkpoint(part: str) -> Measure:
    return lambda inputs, rank: getattr(checkpoint(inputs, rank), part)


def service(inputs: Inputs, jobs: int, steps: int = 1) -> float:
    """From the first submission to the last download."""
    job = grpo(inputs, steps) | {"rewards": [{"builtin": "random"}], "dtype": inputs.dtype}
    folder = inputs.scratch()
    flags = ["--insecure", "--listen=127.0.0.1:0", "--local-worker", "--device=cpu"]
    flags += [f"--state-dir={folder}/state", f"--data-root={inputs.folder}"]
    with (
        serving(inputs.cohort, "learner", *flags, ready=r"listening on (\S+)\n") as address,
        cohort.Client(address, token="") as client,
    ):
        began = time.perf_counter()
        for submitted in [client.submit(job, seed=seed) for seed in range(jobs)]:
            client.download(client.wait(submitted), folder / submitted.id)
        return time.perf_counter() - began


FEATURES = [
    against_trl("start", "Start to step 1, {} layers", 2, deep, "step"),
    against_trl("start-rows", "The same, {} rows", 2000, many_rows, "step"),
    against_trl("grpo", "`grpo`, {} steps", 1, grpo),
    against_trl("sft", "`sft`, {} steps", 1, sft),
    against_trl("distill", "`distill`, {} steps", 1, distill),
    against_trl("images", "Images, {} steps", 1, images),
    Feature(
        "environment",
        "An environment, {} steps",
        1,
        until("end", environment),
        "its prompts alone",
        until("end", schema_alone),
    ),
    Feature(
        "agent",
        "An agent, {} turns",
        2,
        until("end", agent),
        "its samples as one turn",
        until("end", lambda inputs, turns: agent(inputs, 1, 8 * turns)),
    ),
    Feature("save", "Saving, rank {}", 4, of_checkpoint("save"), "a copy", of_checkpoint("copy")),
    Feature(
        "resume", "Resuming, rank {}", 4, of_checkpoint("resume"), "a start", of_checkpoint("start")
    ),
    trainer("grpo-trainer", "`GRPOTrainer`, {} steps", 1, grpo),
    trainer("sft-trainer", "`SFTTrainer`, {} rows", 2000, many_rows),
    Feature(
        "service",
        "The service, {} jobs",
        2,
        service,
        "their steps as one job",
        lambda inputs, jobs: service(inputs, 1, jobs),
    ),
]
