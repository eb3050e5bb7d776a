"""Rewards that give no signal, a false one, or none that is finite; and evaluation."""

import itertools
import json
import subprocess

import pytest
from support.learning import assert_learned, write_learnable_job
from support.paths import COHORT
from support.reward_servers import GrpcServer, Refusal, lengths
from support.training import ONE_PROCESS, QUESTIONS, train, write_job, write_rows


def scored_by(server, **settings):
    return [{"grpc": server.address, "name": "judge", "max_retries": 0, **settings}]


def test_a_constant_reward_gives_no_gradient_and_a_warning(tmp_path, tiny):
    with GrpcServer(lambda texts: [0.7] * len(texts)) as server:
        job = write_job(
            tmp_path, tiny(), rewards=scored_by(server), num_generations=8, max_steps=12
        )
        run = train(job, *ONE_PROCESS)
    assert {sample["advantage"] for sample in run.completions()} == {0}
    assert {line["grad_norm"] for line in run.metrics} == {0}
    assert all(line["logprob_gap"] < 1e-4 for line in run.metrics)
    assert run.log.count("100% of groups were flat: judge gave") == 1


def test_a_completion_that_no_reward_applies_to_is_left_out(tmp_path, tiny):
    with GrpcServer(lambda texts: [1, None, 0, 1]) as server:
        run = train(
            write_job(tmp_path, tiny(), rewards=scored_by(server), max_steps=1), *ONE_PROCESS
        )
    group, (metrics,) = run.completions()[:4], run.metrics
    assert [sample["reward"] for sample in group] == [1, None, 0, 1]
    assert [s["advantage"] for s in group] == pytest.approx([0.577, 0, -1.155, 0.577], abs=1e-3)
    assert metrics["reward"] == pytest.approx(2 / 3)
    assert metrics["rewards/judge/errors"] == 0


def test_a_reward_that_stays_down_stops_the_job_and_loses_no_row(tmp_path, tiny):
    calls, down = itertools.count(), range(8, 1000)

    def answer(texts):
        if next(calls) in down:
            raise Refusal("unavailable")
        return lengths(texts)

    with GrpcServer(answer) as server:
        job = write_job(tmp_path, tiny(), rewards=scored_by(server), max_steps=3)
        run = train(job, *ONE_PROCESS, code=1)
        assert "the reward judge keeps failing" in run.log
        assert "as scripted" in run.log
        assert run.checkpoints == [2]
        # One more round fails, and the step is sampled again.
        calls, down = itertools.count(), range(4)
        samples = train(job, *ONE_PROCESS).completions()
    assert sorted(s["row"] for s in samples if s["sample"] == 0) == list(range(12))
    assert all(sample["reward"] == len(sample["text"]) for sample in samples)


def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path, tiny):
    calls, overflowing = itertools.count(), {5}

    def answer(texts):
        return [1e300 if next(calls) in overflowing else 1, 0, 0, 0]

    with GrpcServer(answer) as server:
        settings = {"rewards": scored_by(server), "scale_rewards": "none", "save_steps": 1}
        run = train(write_job(tmp_path, tiny(), max_steps=3, **settings), "--learners", 3)
        overflowing = range(1000)
        endless = train(write_job(tmp_path / "all", tiny(), max_steps=9, **settings), code=1)
    assert [line["skipped_steps"] for line in run.metrics] == [0, 1, 1]
    assert run.metrics[1]["grad_norm"] is None
    for name in ("adapter_model.safetensors", "optimizer.safetensors"):
        first, second, third = ((run.checkpoint(step) / name).read_bytes() for step in (1, 2, 3))
        assert first == second != third
    assert "not finite in 5 steps in a row" in endless.log


def test_dynamic_sampling_replaces_flat_groups_in_order(tmp_path, tiny):
    flat = {1, 2, 4, 5, 7, 8, 9, 10, 11}
    rows = [{"prompt": "A", "answer": "☃" if n in flat else "the total is 12"} for n in range(16)]
    settings = {
        "rewards": [{"builtin": "edit_similarity"}],
        "shuffle_dataset": False,
        "max_steps": 3,
    }
    settings |= {"prompts_per_step": 2, "dynamic_sampling": True, "dynamic_sampling_rounds": 2}
    settings["benchmark"] = {"completion_lengths": [13, 14, 15, 16]}
    for staleness in (0, 1):
        job = write_job(
            tmp_path / str(staleness), tiny(), rows, max_staleness=staleness, **settings
        )
        run = train(job, *ONE_PROCESS)
        kept = [s["row"] for s in run.completions() if s["sample"] == 0 and "replaced" not in s]
        assert kept == [0, 3, 6, 9, 12, 13]
        assert [line["replaced_groups"] for line in run.metrics] == [2, 4, 2]


def test_evaluation_leaves_training_alone_and_cohort_eval_agrees(tmp_path, tiny):
    held_out = {"path": "test.jsonl", "every_steps": 2, "num_generations": 4, "temperature": 0.5}
    held_out |= {"pass_at_k": [1, 4], "pass_threshold": 0.8, "max_completion_length": 5}
    settings = {"max_steps": 3, "learning_rate": 0.02}
    write_rows(tmp_path / "test.jsonl", QUESTIONS * 9)
    job = write_job(tmp_path, tiny(), eval=held_out, **settings)
    run, alone = train(job), train(write_job(tmp_path / "alone", tiny(), **settings))
    assert run.adapter_bytes == alone.adapter_bytes
    first, _, last = run.evaluations
    assert [line["step"] for line in run.evaluations] == [0, 2, 3]
    assert (first["rows"], first["completions/max_length"]) == (108, 5)
    assert 0.1 < first["pass@1"] < 0.3 < first["pass@4"] < 0.8
    assert first["reward"] != last["reward"]

    for flags, expected in (((), first), (("--adapter", run.folder), last)):
        command = [COHORT, "eval", job, "--device=cpu", "--json", *flags]
        figures = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        for name in ("reward", "pass@4"):
            assert figures[name] == pytest.approx(expected[name])


def test_a_tiny_model_learns(tmp_path, tiny):
    assert_learned(train(write_learnable_job(tmp_path, tiny(), max_staleness=2)))
