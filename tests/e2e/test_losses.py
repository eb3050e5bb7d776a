"""Each loss, away from ratio 1, against a float64 reference and against TRL's own."""

import json

import pytest
import torch
from support.reference import (
    KEEP_GRADIENT,
    Policy,
    Step,
    advantages,
    random_adapter,
    relative_error,
    saved_gradient,
)
from support.training import ONE_PROCESS, train, write_job

LENGTHS = [1, 2, 3, 5, 8, 13, 21, 64]
UNEVEN = {
    **KEEP_GRADIENT,
    "prompts_per_step": 2,
    "num_generations": 8,
    "max_completion_length": 64,
    "benchmark": {"completion_lengths": LENGTHS},
    "learning_rate": 0.005,
    "temperature": 0.9,
}
# Ranks, and tokens in a micro-batch.
WHOLE, CHOPPED, SPREAD = (1, 0), (1, 30), (3, 70)
CASES = [
    (WHOLE, {"loss_type": "dapo", "epsilon_high": 0.28}),
    (SPREAD, {"loss_type": "dapo", "beta": 0.3, "delta": 1.4}),
    (SPREAD, {"loss_type": "grpo", "beta": 0.3}),
    (
        SPREAD,
        {
            "loss_type": "sapo",
            "importance_sampling_level": "sequence",
            "beta": 0.3,
            "use_bias_correction_kl": True,
        },
    ),
    (SPREAD, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    (SPREAD, {"loss_type": "cispo", "epsilon_high": 1.2, "scale_rewards": "batch"}),
    (SPREAD, {"loss_type": "sapo"}),
    (CHOPPED, {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02}),
    (CHOPPED, {"loss_type": "sapo", "importance_sampling_level": "sequence", "beta": 0.1}),
    (CHOPPED, {"loss_type": "cispo", "importance_sampling_level": "sequence"}),
    (CHOPPED, {"ratio_baseline": "learner", "importance_cap": 1.2}),
    (CHOPPED, {"mask_truncated_completions": True, "benchmark": None, "max_completion_length": 8}),
]


@pytest.fixture(scope="module")
def start(tiny, tmp_path_factory):
    return random_adapter(tiny(), tmp_path_factory.mktemp("start"))


def run_job(folder, model, start, layout, settings):
    ranks, tokens = layout
    job = write_job(folder, model, lora={"init_from": start}, micro_batch_tokens=tokens, **settings)
    return train(job, "--learners", ranks, *ONE_PROCESS), json.loads(job.read_text())


def assert_gradient_matches(checkpoint, job, samples, model, current, first_pass, start):
    def logprobs(policy):
        return [policy.logprobs(sample, job["temperature"]) for sample in samples]

    policy = Policy(model, current, torch.float64)
    with torch.no_grad():
        earlier = logprobs(Policy(model, start, torch.float64))
    step = Step(samples, job, logprobs(policy), earlier if first_pass else None, earlier)
    ours = saved_gradient(checkpoint)
    assert relative_error(ours, policy.gradient(step.loss())) < 1e-5
    assert relative_error(ours, policy.gradient(step.trl_loss())) < 1e-5
    return step


@pytest.mark.parametrize(("layout", "settings"), CASES, ids=lambda case: str(case)[1:-1])
def test_stale_step(tmp_path, tiny, start, layout, settings):
    """The second step learns from samples of the first policy."""
    run, job = run_job(tmp_path, tiny(), start, layout, {**UNEVEN, "max_staleness": 1, **settings})
    samples, metrics = run.completions(2), run.metrics[1]
    expected = advantages(samples, job.get("scale_rewards", "group"))
    assert [sample["advantage"] for sample in samples] == pytest.approx(expected.tolist())
    step = assert_gradient_matches(
        run.checkpoint(2), job, samples, tiny(), run.checkpoint(1), False, start
    )
    assert metrics["loss"] == pytest.approx(step.loss().item(), abs=1e-5)
    assert metrics["logprob_gap"] > 0.05
    if step.kind in ("dapo", "grpo", "dr_grpo") and "ratio_baseline" not in settings:
        assert metrics["clip_ratio/low_mean"] > 0
        assert metrics["clip_ratio/high_mean"] > 0
    if "mask_truncated_completions" in settings:
        assert 0 < metrics["completions/clipped_ratio"] < 1
    if "beta" in settings:
        assert run.metrics[0]["kl"] < 1e-9 < metrics["kl"]


@pytest.mark.parametrize("baseline", ["sampler", "learner"])
def test_second_iteration(tmp_path, tiny, start, baseline):
    settings = {**UNEVEN, "max_steps": 1, "ratio_baseline": baseline, "beta": 0.2}
    once, _ = run_job(tmp_path / "once", tiny(), start, SPREAD, settings)
    twice, job = run_job(
        tmp_path / "twice", tiny(), start, SPREAD, settings | {"num_iterations": 2}
    )
    assert_gradient_matches(
        twice.checkpoint(1), job, twice.completions(), tiny(), once.checkpoint(1), True, start
    )
    assert twice.metrics[0]["clip_ratio/low_mean"] > 0 < twice.metrics[0]["clip_ratio/high_mean"]


def test_flat_groups_are_skipped_but_stay_in_the_divisor(tmp_path, tiny, start):
    rows = [{"prompt": "What is it?", "answer": answer} for answer in ("the total is 12", "☃")]
    rewards = [{"builtin": "edit_similarity"}]
    settings = {**UNEVEN, "rows": rows, "rewards": rewards, "max_steps": 1}
    run, job = run_job(tmp_path, tiny(), start, WHOLE, settings)
    samples, (metrics,) = run.completions(), run.metrics
    assert metrics["frac_reward_zero_std"] == 0.5
    assert metrics["rank_tokens/max"] == len(samples[0]["prompt_ids"]) - 1 + sum(LENGTHS)
    assert_gradient_matches(run.checkpoint(1), job, samples, tiny(), start, False, start)
