"""`cohort train` when its input is wrong, or a process dies or freezes."""

import json
import os
import shutil
import signal

import pytest
from support.reward_servers import StepLimit, is_running, wait_until
from support.training import ONE_PROCESS, QUESTIONS, Run, start_training, train, write_job

QUICK = ("--heartbeat-timeout", 3)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_worker_is_named_and_its_prompts_go_to_another(tmp_path, tiny, number):
    with StepLimit(20) as limit:
        job = write_job(tmp_path, tiny(), max_steps=30, rewards=[{"grpc": limit.address}])
        with start_training(job, "--workers", 2, *QUICK) as process:
            process.wait_for(r"step +2/")
            children = process.children().values()
            os.kill(process.child("worker 1"), number)
            limit.steps = 30
            assert "dropped worker 1" in process.wait()
    assert not any(map(is_running, children))
    samples = Run(tmp_path / "out").completions()
    assert [sample["serial"] for sample in samples if sample["sample"] == 0] == list(range(120))


def test_losing_the_last_worker_saves_and_stops(tmp_path, tiny):
    with start_training(write_job(tmp_path, tiny(), max_steps=100_000, save_steps=0)) as process:
        process.wait_for(r"step +2/")
        os.kill(process.child("worker 0"), signal.SIGKILL)
        assert "worker 0 was ended by signal 9, and no worker is left" in process.wait(1)
    run = Run(tmp_path / "out")
    assert run.checkpoints == [len(run.metrics)]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_rank_is_named_and_ends_the_others(tmp_path, tiny, number):
    job = write_job(tmp_path, tiny(), max_steps=100_000)
    with start_training(job, "--learners", 3, *QUICK) as process:
        process.wait_for(r"step +2/")
        children = process.children().values()
        os.kill(process.child("--rank=2"), number)
        assert "error: learner rank 2 was lost" in process.wait(1, seconds=60)
    assert not any(map(is_running, children))


def test_children_do_not_outlive_a_killed_leader(tmp_path, tiny):
    with start_training(write_job(tmp_path, tiny(), max_steps=100_000), "--learners", 2) as process:
        process.wait_for(r"step +1/")
        children = process.children().values()
        assert len(children) == 2
        process.popen.kill()
        wait_until(lambda: not any(map(is_running, children)))


def test_the_last_step_evaluates_while_generation_runs_ahead(tmp_path, tiny):
    held_out = {"path": "rows.jsonl", "every_steps": 2}
    job = write_job(tmp_path, tiny(), max_steps=4, max_staleness=2, eval=held_out)
    with start_training(job, "--learners", 2, "--workers", 2) as process:
        wait_until(lambda: len(process.children()) == 3)
        children = process.children().values()
        assert "warning: dropped" not in process.wait()
    assert not any(map(is_running, children))
    run = Run(tmp_path / "out")
    assert [line["step"] for line in run.evaluations] == [0, 2, 4]
    assert {"job.yaml", "report.html", "adapter", "checkpoints"} <= set(os.listdir(run.folder))


def only_error(run):
    (error,) = [line for line in run.log.splitlines() if "error" in line]
    return error


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_generations": 1}, "num_generations is 1"),
        ({"learning_rat": 1}, "learning_rate"),
        ({"dataset": {"path": "none.jsonl"}}, "none.jsonl"),
        ({"rows": [*QUESTIONS[:2], {"text": "x"}]}, "row 2"),
        ({"rewards": [{"builtin": "exact_match", "column": "label"}]}, "label"),
        (
            {"max_prompt_length": 2, "dataset": {"path": "rows.jsonl", "on_bad_row": "skip"}},
            "no row is usable",
        ),
        ({"lora": {"init_from": "nowhere"}}, "nowhere"),
    ],
)
def test_wrong_input_is_refused_before_the_model_loads(tmp_path, tiny, settings, cause):
    run = train(write_job(tmp_path, tiny(), **settings), code=2)
    assert cause in only_error(run)
    assert "loading" not in run.log


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_cache_tokens": 32}, "kv_cache_tokens is 32"),
        ({"micro_batch_tokens": 2**31 - 1, "prompts_per_step": 12, "num_generations": 4096,
          "max_completion_length": 4000}, "Lower micro_batch_tokens"),
    ],
)  # fmt: skip
def test_a_job_that_cannot_fit_is_refused_before_step_1(tmp_path, tiny, settings, cause):
    run = train(write_job(tmp_path, tiny(), **settings), code=2)
    assert cause in only_error(run)
    assert not (run.folder / "metrics.jsonl").exists()


@pytest.mark.parametrize("damage", ["cut weights", "no weights", "other shape", "other family"])
def test_a_wrong_model_folder_gets_one_message(tmp_path, tiny, damage):
    model = shutil.copytree(tiny(), tmp_path / "model")
    weights, config = model / "model.safetensors", json.loads((model / "config.json").read_text())
    cause = "safetensors"
    if damage == "cut weights":
        weights.write_bytes(weights.read_bytes()[:-1000])
    elif damage == "no weights":
        weights.unlink()
    elif damage == "other shape":
        config["intermediate_size"], cause = 32, "gate_proj"
    else:
        config["model_type"] = cause = "mamba"
    (model / "config.json").write_text(json.dumps(config))
    assert cause in only_error(train(write_job(tmp_path, model), "--learners", 2, code=2))


def test_bad_rows_can_be_skipped(tmp_path, tiny):
    dataset = {"path": "rows.jsonl", "on_bad_row": "skip"}
    job = write_job(tmp_path, tiny(), [*QUESTIONS[:2], {"prompt": ""}], dataset=dataset)
    run = train(job, *ONE_PROCESS)
    assert run.log.count("skipping") == 1
    assert sorted(s["row"] for s in run.completions() if s["sample"] == 0) == [0] * 4 + [1] * 4


def test_a_gpu_that_is_asked_for_is_never_replaced_by_the_cpu(tmp_path, tiny):
    run = train(write_job(tmp_path, tiny()), device="cuda:99", code=2)
    assert "GPU 99 was asked for" in only_error(run)
