"""What a completion counts as when a reward gives it no score."""

import json

import pytest
from support.job_service import cohort
from support.reward_servers import GrpcServer, HttpServer, Refusal
from support.training import ONE_PROCESS, QUESTIONS, train, write_job, write_rows

PICKY = """import time

def score(completion_ids, **_):
    if any(ids[0] % 3 == 0 for ids in completion_ids):
        {}
    return [ids[0] % 2 for ids in completion_ids]
"""


def groups_of(samples):
    return [samples[start : start + 4] for start in range(0, len(samples), 4)]


def check_failed_are_worst(samples):
    mixed = [g for g in groups_of(samples) if {s["reward"] for s in g} >= {None, 1}]
    assert mixed
    for group in mixed:
        worst = min(sample["advantage"] for sample in group)
        assert {s["advantage"] for s in group if s["reward"] is None} == {worst}
        assert worst < 0


@pytest.mark.parametrize("failure", ["raise ValueError", "time.sleep(99)"])
def test_a_completion_that_breaks_a_function_is_its_groups_worst(tmp_path, tiny, failure):
    (tmp_path / "r.py").write_text(PICKY.format(failure))
    rewards = [{"python": "r.py:score", "timeout_seconds": 0.5}]
    run = train(write_job(tmp_path, tiny(), rewards=rewards, max_steps=1), *ONE_PROCESS)
    check_failed_are_worst(run.completions())


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_failed_scores_of_a_server_count_as_the_worst_and_are_reported(tmp_path, tiny, bad):
    with GrpcServer(lambda texts: [1, bad, 0, 1]) as server:
        rewards = [{"grpc": server.address, "name": "judge"}]
        run = train(write_job(tmp_path, tiny(), rewards=rewards, max_steps=1), *ONE_PROCESS)
    check_failed_are_worst(run.completions())
    assert "judge failed on 4 of 16 completions" in run.log
    assert "not a finite number" in run.log


def test_a_completion_that_crashes_a_server_is_told_from_an_outage(tmp_path, tiny):
    def picky(texts):
        if any(len(text) % 3 == 0 for text in texts):
            raise ValueError
        return [1] * len(texts)

    with GrpcServer(picky) as server:
        rewards = [{"grpc": server.address, "max_retries": 0}]
        run = train(write_job(tmp_path, tiny(), rewards=rewards, max_steps=1), *ONE_PROCESS)
    check_failed_are_worst(run.completions())


def test_a_server_that_is_down_leaves_its_groups_unscored(tmp_path, tiny):
    def down_once(texts):
        if len(server.requests) == 1:
            raise Refusal("unavailable")
        return [0, 1, 0, 1]

    with HttpServer(down_once) as server:
        rewards = [{"http": server.address, "max_retries": 0, "max_concurrency": 1}]
        job = write_job(tmp_path, tiny(), rewards=[*rewards, {"builtin": "random"}], max_steps=1)
        run = train(job, *ONE_PROCESS)
    unscored = [sample for sample in run.completions() if sample["reward"] is None]
    assert [sample["advantage"] for sample in unscored] == [0] * 4
    assert "was down for 4" in run.log


def test_failures_raise_neither_the_held_out_reward_nor_the_mean_of_score(tmp_path, tiny):
    rewards = []
    for name, scores in [("whole", [1, 0, 0, 1]), ("broken", [1, float("nan"), 0, 1])]:
        with GrpcServer(lambda texts, scores=scores: scores) as server:
            held_out = {"path": "rows.jsonl", "num_generations": 4}
            job = write_job(
                tmp_path / name, tiny(), rewards=[{"grpc": server.address}], eval=held_out
            )
            rewards.append(
                json.loads(cohort("eval", job, "--device=cpu", "--json").stdout)["reward"]
            )
            write_rows(tmp_path / "saved.jsonl", [{"row": 0, "text": "a"}] * 4)
            table = cohort(
                "score", job, tmp_path / "saved.jsonl", code=int(name == "broken")
            ).stdout
            assert table.splitlines()[-1].split() == ["mean", "0.5000", "0.5000"]
    assert rewards == [0.5, 0.5]


def test_huge_rewards_give_the_right_advantages(tmp_path, tiny):
    with GrpcServer(lambda texts: [0, 1e308, 0, 1e308]) as server:
        run = train(write_job(tmp_path, tiny(), rewards=[{"grpc": server.address}]), *ONE_PROCESS)
    expected = [-0.866, 0.866] * 2
    assert [s["advantage"] for s in run.completions()[:4]] == pytest.approx(expected, abs=1e-3)
    assert run.metrics[0]["grad_norm"] > 0


def test_a_failing_reward_of_weight_0_leaves_training_as_without_it(tmp_path, tiny):
    alone = train(write_job(tmp_path / "alone", tiny()), *ONE_PROCESS)
    with GrpcServer(lambda texts: [float("nan")] * len(texts)) as server:
        rewards = [{"builtin": "random"}, {"grpc": server.address, "weight": 0}]
        beside = train(write_job(tmp_path / "beside", tiny(), rewards=rewards), *ONE_PROCESS)
    assert beside.adapter_bytes == alone.adapter_bytes


def test_length_penalty_follows_an_evaluations_own_limit(tmp_path, tiny):
    write_rows(tmp_path / "test.jsonl", [{"prompt": row["prompt"] + "!"} for row in QUESTIONS])
    held_out = {"path": "test.jsonl", "max_completion_length": 4, "num_generations": 4}
    rewards = [{"builtin": "length_penalty", "soft_punish_cache": 1}]
    job = write_job(tmp_path, tiny(), rewards=rewards, eval=held_out)
    figures = json.loads(cohort("eval", job, "--device=cpu", "--json").stdout)
    assert figures["reward"] <= -figures["completions/clipped_ratio"] + 1e-9 < 0
