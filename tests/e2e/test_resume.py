"""Stopping and resuming changes nothing, and what was saved is never lost."""

import json
import random
import resource
import shutil
import signal
import threading
import time

import pytest
from support.paths import ROOT
from support.reference import Policy, largest_gap, random_adapter
from support.reward_servers import GrpcServer, lengths
from support.tiny_models import tiny_model
from support.training import (
    ONE_PROCESS,
    QUESTIONS,
    Run,
    start_training,
    train,
    write_job,
    write_rows,
)

TWO_EPOCHS = {
    "max_steps": None,
    "num_train_epochs": 2,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "lora": {"r": 4, "lora_dropout": 0.1},
    "eval": {"path": "rows.jsonl", "every_steps": 2},
}


class Tripwire(GrpcServer):
    """Scores by length, and signals a process when it is first asked about a chosen step."""

    def __init__(self):
        super().__init__(lengths)
        self._armed = {}

    def arm(self, step, process, number, delay=0.0):
        self._armed = {step: threading.Timer(delay, process.popen.send_signal, [number])}

    def _score(self, request, context):
        if request.completions and (timer := self._armed.pop(request.step, None)):
            timer.start()
            time.sleep(0.1 if timer.interval == 0 else 0)
        return super()._score(request, context)


def without_times(lines):
    timed = ("time", "second")
    return [{k: v for k, v in line.items() if not any(t in k for t in timed)} for line in lines]


def interrupt_at_each_step(job, server, number, *flags):
    delays = random.Random(0)
    for step in range(6):
        with start_training(job, *flags) as process:
            server.arm(step, process, number, delays.uniform(0, 0.03) * (number == signal.SIGKILL))
            assert process.popen.wait(120) in (0, 1, -signal.SIGKILL), process.log()
    return train(job, *flags)


@pytest.mark.parametrize(
    ("number", "settings"),
    [(signal.SIGKILL, {"save_steps": 1}), (signal.SIGTERM, {"save_steps": 0, "num_iterations": 2})],
    ids=["killed", "stopped"],
)
def test_a_broken_run_equals_an_unbroken_one(tmp_path, tiny, number, settings):
    with Tripwire() as server:
        settings = {**TWO_EPOCHS, "rewards": [{"grpc": server.address}], **settings}
        unbroken = train(write_job(tmp_path / "unbroken", tiny(), **settings))
        broken = interrupt_at_each_step(write_job(tmp_path, tiny(), **settings), server, number)
    assert "resuming from step" in broken.log
    assert len(broken.checkpoints) >= 5
    assert broken.adapter_bytes == unbroken.adapter_bytes
    assert broken.completions() == unbroken.completions()
    assert without_times(broken.metrics) == without_times(unbroken.metrics)
    assert without_times(broken.evaluations) == without_times(unbroken.evaluations)


def test_running_ahead_loses_no_row_and_repeats_none(tmp_path, tiny):
    with Tripwire() as server:
        settings = {"rewards": [{"grpc": server.address}], "max_staleness": 2, "save_steps": 1}
        job = write_job(tmp_path, tiny(), **TWO_EPOCHS, **settings)
        run = interrupt_at_each_step(job, server, signal.SIGKILL, *ONE_PROCESS)
    firsts = [sample for sample in run.completions() if sample["sample"] == 0]
    assert [sample["serial"] for sample in firsts] == list(range(24))
    assert sorted(sample["row"] for sample in firsts) == sorted([*range(12)] * 2)
    assert [line["step"] for line in run.evaluations] == [0, 2, 4, 6]


def test_ctrl_c_saves(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), max_steps=100_000, save_steps=0)
    with start_training(job, "--learners", 2) as process:
        process.wait_for(r"step +3/")
        process.popen.send_signal(signal.SIGINT)
        assert "Run the same command again" in process.wait(1)
    run = Run(tmp_path / "out")
    assert run.checkpoints == [len(run.metrics)]


def test_four_ranks_resume_on_two_with_more_steps(tmp_path, tiny):
    start = random_adapter(tiny(), tmp_path / "start", size=0.3)
    settings = {"lora": {"init_from": start}, "beta": 0.5, "learning_rate": 0.01}
    unbroken = train(
        write_job(tmp_path / "unbroken", tiny(), max_steps=5, **settings), *ONE_PROCESS
    )
    job = write_job(tmp_path, tiny(), **settings)
    train(job, "--learners", 4, *ONE_PROCESS)
    shutil.rmtree(start)  # The checkpoint holds the reference policy.
    run = train(job, "--learners", 2, "--set", "max_steps=5")
    divergences = [line["kl"] for line in run.metrics]
    assert divergences[0] < 1e-9 < divergences[2]
    assert divergences == pytest.approx(
        [line["kl"] for line in unbroken.metrics], rel=1e-3, abs=1e-9
    )
    assert all(line["logprob_gap"] < 1e-4 for line in run.metrics)


def test_a_changed_job_is_refused_and_nothing_is_touched(tmp_path, tiny):
    job = write_job(tmp_path, tiny())
    run = train(job, *ONE_PROCESS)

    def files():
        return {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}

    def refusal(*changes):
        flags = [f"--set={change}" for change in ("max_steps=3", *changes)]
        return train(job, *ONE_PROCESS, *flags, code=2).log

    before = files()
    log = refusal("learning_rate=0.5", "lora.r=8")
    assert "learning_rate was 0.001 and is now 0.5" in log
    assert "lora.r was 4 and is now 8" in log
    assert "past the job's 1" in refusal("max_steps=1")
    other = tiny_model("qwen3", tmp_path / "other", seed=1, eos_token_id=list(range(200, 232)))
    assert "another model" in refusal(f"model={other}")
    write_rows(tmp_path / "rows.jsonl", QUESTIONS[:-1])
    assert "had 12 rows and now has 11" in refusal()
    write_rows(tmp_path / "rows.jsonl", QUESTIONS)
    assert "loading" not in train(job, *ONE_PROCESS).log
    assert files() == before


def test_a_damaged_checkpoint_is_passed_over(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), max_steps=3, save_steps=1)
    run = train(job, *ONE_PROCESS)
    adapter, samples = run.adapter_bytes, run.completions()
    with (run.checkpoint(3) / "optimizer.safetensors").open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"rot")
    (run.checkpoint(2) / "state.json").write_text("{")
    run = train(job, *ONE_PROCESS)
    assert "step-3: optimizer.safetensors fails its checksum" in run.log
    assert "resuming from step 1" in run.log
    assert (run.adapter_bytes, run.completions()) == (adapter, samples)


def test_a_full_disk_during_a_save_leaves_the_last_checkpoint(tmp_path, tiny):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    job = write_job(tmp_path, tiny(), log_completions=False, save_total_limit=1)
    train(job, *ONE_PROCESS)
    run = train(job, *ONE_PROCESS, "--set=max_steps=4", code=1, preexec_fn=limit_file_size)
    assert "optimizer.safetensors" in run.log
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["step-2"]
    run = train(job, *ONE_PROCESS, "--set=max_steps=4")
    assert ([line["step"] for line in run.metrics], run.checkpoints) == ([1, 2, 3, 4], [4])


def test_the_best_checkpoint_is_kept_and_exported(tmp_path, tiny):
    class PeaksAtThree(GrpcServer):
        def _score(self, request, context):
            self.answer = lambda texts: [i - abs(request.step - 3) for i in range(len(texts))]
            return super()._score(request, context)

    with PeaksAtThree(None) as server:
        settings = {
            "eval": {"path": "rows.jsonl", "every_steps": 1},
            "max_steps": 8,
            "save_steps": 2,
        }
        settings |= {"save_total_limit": 3, "load_best_model_at_end": True}
        rewards = [{"grpc": server.address, "max_concurrency": 1}]
        run = train(write_job(tmp_path, tiny(), rewards=rewards, **settings), *ONE_PROCESS)
        assert run.checkpoints == [3, 6, 8]
        assert run.adapter_bytes == (run.checkpoint(3) / "adapter_model.safetensors").read_bytes()
        # A lower limit spares it, even in a job that evaluates nothing.
        fewer = {"max_steps": 8, "save_total_limit": 1}
        train(write_job(tmp_path, tiny(), rewards=rewards, **fewer), *ONE_PROCESS)
    assert run.checkpoints == [3, 8]


def test_two_jobs_cannot_share_a_folder(tmp_path, tiny):
    with start_training(write_job(tmp_path, tiny(), max_steps=100_000), *ONE_PROCESS) as first:
        first.wait_for(r"step +1/")
        second = write_job(tmp_path / "second", tiny(), output_dir=tmp_path / "out")
        assert "another job is using" in train(second, *ONE_PROCESS, code=2).log


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The fixture was saved by the first release. Never regenerate it: add one for a new format."""
    folder = shutil.copytree(ROOT / "tests/e2e/format-1", tmp_path / "run")
    assert (
        json.loads((folder / "out/checkpoints/step-2/state.json").read_text())["format_version"]
        == 1
    )
    run = train(
        folder / "job.yaml", *ONE_PROCESS, "--set=max_steps=3", "--set=log_completions=true"
    )
    assert [line["step"] for line in run.metrics] == [1, 2, 3]
    assert largest_gap(Policy(folder / "model", run.checkpoint(2)), run.completions(3)) < 1e-4
    expected = json.loads((folder / "step-3.json").read_text())
    assert [sample["completion_ids"] for sample in run.completions(3)] == expected["completion_ids"]
    moved = Policy(folder / "model", run.folder / "adapter").logprobs(run.completions(3)[0])
    assert moved.tolist() == pytest.approx(expected["logprobs_after"], abs=1e-3)
