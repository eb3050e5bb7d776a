"""kv_cache_dtype: fp8 changes the sampler's numerics, and leaves the learner's alone."""

import json

import pytest
from support.fp8_cache import check_sampler
from support.gpu_parity import write_step
from support.parity import published_model
from support.reference import Step, relative_error, saved_gradient
from support.tiny_models import tiny_model
from support.training import train, write_job

FP8 = {"kv_cache_dtype": "fp8"}


def test_the_sampler_reads_what_torch_rounds(tmp_path, tiny):
    job, policy = write_step(tmp_path, tiny(), "float32", **FP8)
    check_sampler(policy, train(job).completions())


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("qwen3", {}, {"kv_cache_tokens": 256}),
        ("gemma4", {"global_head_dim": 64}, {"kv_cache_dtype": "fp8_e4m3"}),
    ],
)
def test_the_gradient_is_pefts_for_what_the_sampler_drew(tmp_path, family, shape, settings):
    model = tiny_model(family, tmp_path / "model", **shape)
    job, policy = write_step(tmp_path, model, "float32", **FP8 | settings)
    run = train(job)
    samples = run.completions()
    exact = [policy.logprobs(sample) for sample in samples]
    assert 1.001 < run.metrics[0]["logprob_gap_exp"] < 1.05
    theirs = policy.gradient(Step(samples, json.loads(job.read_text()), exact).loss())
    assert relative_error(saved_gradient(run.checkpoint(1)), theirs) < 1e-4


def test_a_run_resumes_with_another_cache(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), max_steps=1, max_staleness=0)
    train(job)
    run = train(job, "--set=max_steps=2", "--set=kv_cache_dtype=fp8")
    before, after = (line["logprob_gap"] for line in run.metrics)
    assert before < 1e-5 < after


def test_what_it_cannot_do_is_refused_by_name(tmp_path, tiny):
    job = write_job(tmp_path / "type", tiny(), kv_cache_dtype="fp8_e5m2")
    assert "kv_cache_dtype" in train(job, code=2).log
    model = tiny_model("qwen3", tmp_path / "model", head_dim=24)
    assert "multiple of 32" in train(write_job(tmp_path / "heads", model, **FP8), code=2).log


def test_smollm2_stays_close_to_its_learner(tmp_path, native_bfloat16):
    """Free text has a higher entropy than the quickstart, and so a larger gap."""
    questions = ["Write a story about a lighthouse.", "What is 17 + 25? Think step by step."]
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in questions]
    settings = {"prompts_per_step": 2, "num_generations": 8, "max_completion_length": 200}
    settings |= {"dtype": "bfloat16", "max_steps": 2, "max_staleness": 0, "learning_rate": 1e-5}
    for line in train(write_job(tmp_path, published_model(), rows, **settings, **FP8)).metrics:
        print(line["logprob_gap_exp"])
        assert 1 < line["logprob_gap_exp"] < 1.05
