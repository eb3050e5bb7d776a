"""Training with Python rewards, and the Python client against the real service."""

import json
import os
import re
import signal
import subprocess
import sys
from statistics import fmean

import pytest
from cohort import Client, CohortError, JobError
from support.paths import COHORT, ROOT
from support.reward_servers import closed_port, is_running, python_environment, wait_until
from support.training import ONE_PROCESS, Run, Service, start_training, train, write_job

REWARDS = """\
import os, time

def low_ids(completion_ids, trainer_state, log_metric, **kwargs):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    return [sum(i < 100 for i in ids) / len(ids) for ids in completion_ids]

async def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": int(ground_truth), "letters": len(solution_str)}

def breaks(completions, trainer_state, **kwargs):
    if trainer_state.global_step >= 2:
        raise RuntimeError("the judge is gone")
    return list(map(len, completions))

def hangs(completions, **kwargs):
    open(os.path.join(os.path.dirname(__file__), f"pid-{os.getpid()}"), "w").close()
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def rewards_file(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)


def python(function, **settings):
    return {"python": f"rewards.py:{function}", "processes": 2, **settings}


def test_python_rewards_teach_a_model_and_log_their_metrics(tmp_path, tiny):
    rewards = [python("low_ids"), python("compute_score", weight=0)]
    length = {"max_steps": None, "num_train_epochs": 8, "max_completion_length": 4}
    job = write_job(
        tmp_path, tiny(), rewards=rewards, num_generations=8, learning_rate=2e-2, **length
    )
    run = train(job)
    for sample in run.completions():
        ids = sample["completion_ids"]
        assert sample["reward"] == sum(i < 100 for i in ids) / len(ids)
    scores = [line["reward"] for line in run.metrics]
    assert fmean(scores[-3:]) > fmean(scores[:3]) + 0.3
    progress = [line["rewards/low_ids/metrics/progress"] for line in run.metrics]
    assert progress == pytest.approx([step / 24 for step in range(24)])
    first, samples = run.metrics[0], run.completions(1)
    answers = [sample["row"] + sample["row"] ** 2 for sample in samples]
    assert first["rewards/compute_score/mean"] == pytest.approx(fmean(answers))
    letters = fmean(len(sample["text"]) for sample in samples)
    assert first["rewards/compute_score/metrics/letters"] == pytest.approx(letters)

    command = [COHORT, "score", job, run.folder / "completions.jsonl"]
    table = subprocess.check_output(command, env=python_environment(), text=True, timeout=120)
    assert float(table.splitlines()[-1].split()[1]) == pytest.approx(fmean(scores), abs=1e-4)


def test_the_example_trains(tmp_path, tiny):
    settings = {"model": tiny(), "output_dir": tmp_path, "max_steps": 1}
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    command = [COHORT, "train", ROOT / "examples/rewards/job.yaml", "--device=cpu", *flags]
    subprocess.run(command, env=python_environment(), check=True, timeout=240)
    (step,) = Run(tmp_path).metrics
    assert (step["frac_unscored"], step["rewards/in_order/errors"]) == (0, 0)


@pytest.mark.parametrize("form", [{"grpc": "{}"}, {"http": "http://{}/get_reward"}], ids=min)
def test_an_unreachable_server_is_reported_before_the_model_loads(tmp_path, tiny, form):
    with closed_port() as port:
        reward = {kind: address.format(port) for kind, address in form.items()}
        job = write_job(tmp_path, tiny(), rewards=[{**reward, "max_retries": 0}])
        run = train(job, *ONE_PROCESS, code=1)
    assert re.search(f"cannot reach .*{port}", run.log)
    assert "loading" not in run.log


def test_a_function_that_keeps_failing_saves_and_stops(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), rewards=[python("breaks")], max_steps=4)
    run = train(job, *ONE_PROCESS, code=1)
    assert re.search("the reward breaks keeps failing.*RuntimeError at rewards.py line 12", run.log)
    assert run.log.count("RuntimeError: the judge is gone") == 1
    assert run.checkpoints == [2]
    assert [line["step"] for line in run.metrics] == [1, 2]


def test_ctrl_c_does_not_wait_for_a_function_that_hangs(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), rewards=[python("hangs", timeout_seconds=600)])
    with start_training(job, *ONE_PROCESS) as process:
        wait_until(lambda: any(tmp_path.glob("pid-*")), 120)
        os.kill(process.pid, signal.SIGINT)
        process.wait(code=1, seconds=60)
    wait_until(lambda: not any(is_running(file.name[4:]) for file in tmp_path.glob("pid-*")))


def test_the_service_refuses_a_python_reward_unless_allowed(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), rewards=[python("low_ids")])
    with Service(tmp_path, f"--model-dir={tiny()}", workers=0) as service:
        with Client(service.address) as client:
            with pytest.raises(CohortError, match="--allow-python-rewards"):
                client.submit(job)
            assert client.jobs() == []
        assert not service.learner.children()


def test_the_client_runs_jobs_on_the_service(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), rewards=[python("low_ids")])
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    flags = (f"--model-dir={tiny()}", "--allow-python-rewards")
    with Service(tmp_path, *flags) as service, Client(service.address) as client:
        output = subprocess.check_output(
            [sys.executable, "-c", example],
            cwd=tmp_path,
            env=python_environment(COHORT_SERVER=service.address),
            text=True,
            timeout=240,
        )
        run, (first,) = Run(tmp_path / "out"), client.jobs()
        assert output.splitlines() == [f"{n + 1} {run.metrics[n]['reward']}" for n in range(3)]
        assert (tmp_path / "adapter/adapter_model.safetensors").read_bytes() == run.adapter_bytes
        assert (first.state, first.step, first.spec["lora"]["r"]) == ("succeeded", 3, 8)
        assert client.wait(first) == first
        assert list(client.watch(first)) == run.metrics

        assert client.validate(job, output_dir="other")["temperature"] == 1
        endless = {"max_steps": 10**6, "output_dir": "long", "request_id": "once"}
        second = client.submit(job, **endless)
        assert client.submit(job, **endless).id == second.id
        steps = client.watch(second)
        assert next(steps)["step"] == 1
        client.pause(second)
        wait_until(lambda: client.get(second).state == "paused")
        assert client.resume(second).state in ("queued", "running")
        client.cancel(second)
        with pytest.raises(JobError, match="was cancelled"):
            list(steps)
        assert [one.id for one in client.jobs()] == [second.id, first.id]
        assert [one.id for one in client.jobs("cancelled")] == [second.id]
        with pytest.raises(CohortError) as error:
            client.get("absent")
        assert error.value.code == "NOT_FOUND"


def test_evaluating_a_job_of_epochs_gives_rewards_a_length_to_divide_by(tmp_path, tiny):
    settings = {"max_steps": None, "num_train_epochs": 1, "eval": {"path": "rows.jsonl"}}
    job = write_job(tmp_path, tiny(), rewards=[python("low_ids")], **settings)
    command = [COHORT, "eval", job, "--json", "--device=cpu"]
    figures = json.loads(subprocess.check_output(command, env=python_environment()))
    assert figures["rewards/low_ids/errors"] == figures["rewards/low_ids/metrics/progress"] == 0
