"""Sampler and learner against transformers and PEFT, for every family."""

import pytest
import torch
import transformers
from PIL import Image
from support.parity import (
    ROWS,
    SMOLLM2,
    TEMPERATURE,
    assert_loads_in_peft,
    assert_step_matches,
    one_step,
    picture_rows,
    published_model,
)
from support.reference import (
    Policy,
    Step,
    largest_gap,
    random_adapter,
    relative_error,
    saved_adapter,
    saved_gradient,
)
from support.tiny_models import TEXT_FAMILIES, VISION_FAMILIES, tiny_model
from support.training import ONE_PROCESS, QUESTIONS, train, write_job


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_log_probs_and_gradient(tmp_path, tiny, family):
    lengths = {"benchmark": {"completion_lengths": [1, 7, 33, 40]}, "max_completion_length": 40}
    run, policy, job = one_step(tmp_path, tiny(family), *ONE_PROCESS, **lengths)
    assert_step_matches(run, policy, job)
    assert_loads_in_peft(run, tiny(family))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_delta_net_around_the_convolutions_width_and_the_chunks_length(
    tmp_path, tiny, checkpointing
):
    rows = [{"prompt": "~" * length} for length in (1, 2, 3, 4, 64, 65, 66, 600)]
    lengths = {"benchmark": {"completion_lengths": [2, 63, 65]}, "max_completion_length": 65}
    settings = {"rows": rows, "num_generations": 3, "gradient_checkpointing": checkpointing}
    run, policy, job = one_step(
        tmp_path, tiny("qwen3_5_text"), "--learners=2", **settings, **lengths
    )
    assert {len(sample["prompt_ids"]) for sample in run.completions()} > {1, 2, 3, 64}
    assert_step_matches(run, policy, job)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4", "gemma4_moe"])
def test_recomputing_with_the_twins_and_a_small_cache(tmp_path, tiny, family):
    settings = {"gradient_checkpointing": True, "kv_cache_tokens": 256, "max_decode_batch": 3}
    flags = (*ONE_PROCESS, "--kernels", "reference")
    assert_step_matches(*one_step(tmp_path, tiny(family), *flags, **settings))


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (("--kernels", "reference"), {}),
        ((), {"gradient_checkpointing": True}),
        ((), {"adapter": {"use_rslora": True, "target_modules": ["v_proj", "up_proj"]}}),
    ],
    ids=["twins", "recomputed", "rslora on two modules"],
)
def test_other_paths(tmp_path, tiny, flags, settings):
    assert_step_matches(*one_step(tmp_path, tiny("gemma2"), *ONE_PROCESS, *flags, **settings))


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "qwen3_vl", "gemma4"])
def test_bfloat16_stays_close(tmp_path, tiny, family):
    Image.effect_mandelbrot((90, 70), (-2, -1, 1, 1), 50).save(tmp_path / "set.png")
    rows = [*ROWS, {"prompt": "What is it?", "image": "set.png"}] if "vl" in family else ROWS
    # At this temperature the entropy is about that of a trained model.
    settings = {"dtype": "bfloat16", "temperature": 0.2, "beta": 0.1, "rows": rows}
    run, policy, job = one_step(tmp_path, tiny(family), **settings)
    (metrics,) = run.metrics
    assert metrics["entropy"] < 2
    assert 1 < metrics["logprob_gap_exp"] < 1.05
    assert metrics["grad_norm"] > 0
    if "vl" not in family:
        samples = run.completions()
        exact = Step(
            samples,
            job,
            [policy.logprobs(s, 0.2) for s in samples],
            None,
            [s["logprobs"] for s in samples],
        )
        assert (
            relative_error(saved_gradient(run.checkpoint(1)), policy.gradient(exact.loss())) < 0.2
        )


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_moe"])
def test_bfloat16_is_no_worse_than_in_transformers(tmp_path, tiny, family):
    """With random weights, a long-lived state or a router's choice magnifies every rounding."""
    run, policy, job = one_step(tmp_path, tiny(family), *ONE_PROCESS, dtype="bfloat16")
    samples = run.completions()
    exact, theirs = (
        each.gradient(Step(samples, job, [each.logprobs(s, TEMPERATURE) for s in samples]).loss())
        for each in (policy, Policy(tiny(family), tmp_path / "start", torch.bfloat16))
    )
    assert relative_error(saved_gradient(run.checkpoint(1)), exact) < relative_error(theirs, exact)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_yarn(tmp_path, family):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
    rope["original_max_position_embeddings"] = 2048
    model = tiny_model(family, tmp_path / "model", rope_parameters=rope)
    assert_step_matches(*one_step(tmp_path, model, *ONE_PROCESS))


@pytest.mark.parametrize(
    ("family", "learners"), [("qwen3_vl", 1), *((f, 3) for f in VISION_FAMILIES)]
)
def test_images_of_odd_sizes_in_mixed_rows(tmp_path, tiny, family, learners):
    """Four rows share one instruction, and on three ranks some get images and one only text."""
    sizes = [[(67, 131)], [(203, 45)], [(67, 131)], [(97, 33), (300, 311)], [], []]
    rows, pixels, prompts = picture_rows(tmp_path, tiny(family), sizes)
    run, policy, job = one_step(tmp_path, tiny(family), "--learners", learners, rows=rows)
    assert all(sample["prompt_ids"] == prompts[sample["row"]] for sample in run.completions())
    assert_step_matches(run, policy, job, pixels)
    assert_loads_in_peft(run, tiny(family))


def test_every_worker_samples_under_each_new_adapter(tmp_path, tiny):
    """Every step has the same prompt, so a cache left from an older adapter would show."""
    settings = {"max_steps": 4, "save_steps": 1, "learning_rate": 0.03, "temperature": TEMPERATURE}
    run = train(write_job(tmp_path, tiny(), QUESTIONS[:1], **settings), "--workers", 2)
    assert largest_gap(Policy(tiny()), run.completions(1), TEMPERATURE) < 1e-4
    for step in (2, 3, 4):
        samples = run.completions(step)
        assert {sample["policy_version"] for sample in samples} == {step - 1}
        assert largest_gap(Policy(tiny(), run.checkpoint(step - 1)), samples, TEMPERATURE) < 1e-4
        assert largest_gap(Policy(tiny()), samples, TEMPERATURE) > 0.5
    exported = saved_adapter(run.folder / "adapter")
    assert {tensor.dtype for tensor in exported.values()} == {torch.float32}
    assert relative_error(exported, saved_adapter(run.checkpoint(4))) == 0


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_optimizer_and_schedule_match_torch(tmp_path, tiny, schedule):
    start = random_adapter(tiny(), tmp_path / "start")
    settings = {"max_steps": 5, "warmup_steps": 2, "weight_decay": 0.1, "max_grad_norm": 0.05}
    job = write_job(
        tmp_path, tiny(), lora={"init_from": start}, lr_scheduler_type=schedule, **settings
    )
    run = train(job, *ONE_PROCESS)

    policy = Policy(tiny(), start)
    factors = {n: p for n, p in policy.model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(factors.values(), lr=1e-3, weight_decay=0.1)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = transformers.get_scheduler(name, optimizer, 2, 5)
    for metrics in run.metrics:
        samples = run.completions(metrics["step"])
        optimizer.zero_grad()
        Step(samples, {}, [policy.logprobs(sample) for sample in samples]).loss().backward()
        norm = torch.nn.utils.clip_grad_norm_(factors.values(), 0.05).item()
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert norm > 0.05
        assert metrics["learning_rate"] == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    before, ours = saved_adapter(start), saved_adapter(run.folder / "adapter")
    theirs = {name.replace(".default", ""): factor for name, factor in factors.items()}
    moved = [{name: side[name] - before[name] for name in before} for side in (ours, theirs)]
    assert relative_error(*moved) < 1e-3


def test_published_weights(tmp_path):
    folder = published_model()
    rows = [{"prompt": "The capital of France is"}]
    settings = {"max_steps": 1, "prompts_per_step": 1, "num_generations": 2}
    run = train(
        write_job(tmp_path, SMOLLM2, rows, max_completion_length=8, **settings), *ONE_PROCESS
    )
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert largest_gap(Policy(folder), run.completions()) < 1e-4
