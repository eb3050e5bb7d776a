"""Ranks, workers, micro-batches and the cache's size change only speed and rounding."""

import pytest
from support.reference import KEEP_GRADIENT, relative_error, saved_adapter, saved_gradient
from support.training import ONE_PROCESS, QUESTIONS, train, write_job

DROPOUT = {"r": 4, "lora_alpha": 8, "lora_dropout": 0.2}


def tokens(run):
    return [(s["step"], s["row"], s["completion_ids"]) for s in run.completions()]


def assert_same_training(one, other):
    assert tokens(one) == tokens(other)
    for name in ("reward", "grad_norm", "entropy"):
        ours, theirs = ([line[name] for line in run.metrics] for run in (one, other))
        assert ours == pytest.approx(theirs, rel=1e-4)
    adapters = [saved_adapter(run.folder / "adapter") for run in (one, other)]
    # B starts at zero, so that all of it is learned.
    learned = [{name: t for name, t in side.items() if "lora_B" in name} for side in adapters]
    assert relative_error(*learned) < 1e-3


def test_three_ranks_and_two_workers_learn_as_one_of_each(tmp_path, tiny):
    settings = {"max_steps": 4, "prompts_per_step": 5, "num_generations": 8, "lora": DROPOUT}
    settings |= {"max_completion_length": 48, "beta": 0.05}
    one = train(write_job(tmp_path / "one", tiny(), **settings))
    job = write_job(tmp_path / "many", tiny(), micro_batch_tokens=64, **settings)
    many = train(job, "--learners", 3, "--workers", 2)
    assert_same_training(one, many)
    assert len({len(ids) for _, _, ids in tokens(one)}) > 20
    assert one.metrics[-1]["logprob_gap"] > 1e-3, "dropout is not on"
    for line in many.metrics:
        assert line["rank_tokens/max"] <= 1.1 * line["rank_tokens/mean"]

    other = train(write_job(tmp_path / "seed", tiny(), seed=1, shuffle_dataset=False, **settings))
    same = train(write_job(tmp_path / "same", tiny(), shuffle_dataset=False, **settings))
    assert [row for _, row, _ in tokens(other)] == [row for _, row, _ in tokens(same)]
    assert sum(a == b for a, b in zip(tokens(other), tokens(same), strict=True)) < 4


def test_more_ranks_than_samples(tmp_path, tiny):
    settings = {"prompts_per_step": 1, "num_generations": 2, **KEEP_GRADIENT}
    one = train(write_job(tmp_path / "one", tiny(), **settings), *ONE_PROCESS)
    four = train(write_job(tmp_path / "four", tiny(), **settings), "--learners", 4, *ONE_PROCESS)
    assert_same_training(one, four)
    assert relative_error(*(saved_gradient(run.checkpoint(1)) for run in (one, four))) < 1e-5


def test_a_full_cache_preempts_and_changes_nothing(tmp_path, tiny):
    lengths = {"benchmark": {"completion_lengths": [5, 40, 70, 100]}, "max_completion_length": 100}
    roomy = train(write_job(tmp_path / "roomy", tiny(), **lengths), *ONE_PROCESS)
    job = write_job(tmp_path / "tight", tiny(), kv_cache_tokens=256, max_decode_batch=5, **lengths)
    assert_same_training(roomy, train(job, *ONE_PROCESS))


@pytest.mark.parametrize("workers", [0, 2])
def test_running_ahead_trains_every_row_within_the_bound(tmp_path, tiny, workers):
    job = write_job(tmp_path, tiny(), max_steps=None, num_train_epochs=2, max_staleness=2)
    run = train(job, "--workers", workers)
    samples = run.completions()
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5, 6]
    rows = [sample["row"] for sample in samples if sample["sample"] == 0]
    assert sorted(rows[:12]) == sorted(rows[12:]) == list(range(len(QUESTIONS)))
    assert rows[:12] != rows[12:]
    lags = {sample["step"] - 1 - sample["policy_version"] for sample in samples}
    assert {0} < lags <= {0, 1, 2}
