"""Sampler and learner against transformers and PEFT, for every family."""

import json

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support.reference import (
    KEEP_GRADIENT,
    Policy,
    Step,
    largest_gap,
    random_adapter,
    relative_error,
    saved_adapter,
    saved_gradient,
)
from support.tiny_models import TEXT_FAMILIES, tiny_model
from support.training import ONE_PROCESS, QUESTIONS, train, write_job

TEMPERATURE = 0.7
# Longer than Gemma's window and than a page of the cache; a chat; and a single token.
ROWS = [
    {"prompt": "Read the form and answer with the number alone. " * 4},
    {"prompt": [{"role": "user", "content": "What is the total on this form?"}]},
    {"prompt": "A"},
]


def one_step(folder, model, *flags, rows=ROWS, adapter=None, **settings):
    adapter = random_adapter(model, folder / "start", **(adapter or {}))
    settings = {
        "max_steps": 1,
        "prompts_per_step": len(rows),
        "temperature": TEMPERATURE,
        **settings,
    }
    job = write_job(folder, model, rows, lora={"init_from": adapter}, **KEEP_GRADIENT, **settings)
    return train(job, *flags), Policy(model, adapter), json.loads(job.read_text())


def assert_step_matches(run, policy, job, pixels=None):
    samples = run.completions()
    logprobs = [policy.logprobs(s, TEMPERATURE, pixels and pixels[s["row"]]) for s in samples]
    for sample, theirs in zip(samples, logprobs, strict=True):
        assert sample["logprobs"] == pytest.approx(theirs.tolist(), abs=1e-4)
    (metrics,) = run.metrics
    assert metrics["logprob_gap"] < 1e-4
    theirs = policy.gradient(Step(samples, job, logprobs).loss())
    ours = saved_gradient(run.checkpoint(1))
    for name in theirs:
        assert relative_error({name: ours[name]}, {name: theirs[name]}) < 1e-4, name
    norm = torch.cat([gradient.flatten() for gradient in theirs.values()]).norm().item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_log_probs_and_gradient(tmp_path, tiny, family):
    lengths = {"benchmark": {"completion_lengths": [1, 7, 33, 40]}, "max_completion_length": 40}
    assert_step_matches(*one_step(tmp_path, tiny(family), *ONE_PROCESS, **lengths))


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


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "qwen3_vl"])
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


def test_yarn(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
    rope["original_max_position_embeddings"] = 2048
    model = tiny_model("qwen3", tmp_path / "model", rope_parameters=rope)
    assert_step_matches(*one_step(tmp_path, model, *ONE_PROCESS))


@pytest.mark.parametrize("learners", [1, 3])
def test_images_of_odd_sizes_in_mixed_rows(tmp_path, tiny, learners):
    """Four rows share one instruction, and on three ranks some get images and one only text."""
    model, random = tiny("qwen3_vl"), np.random.default_rng(0)
    processor = transformers.AutoProcessor.from_pretrained(model)
    sizes = [[(67, 131)], [(203, 45)], [(67, 131)], [(97, 33), (300, 311)], [], []]
    rows, pixels, prompts = [], [], []
    for row, own in enumerate(sizes):
        images = [Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in own]
        names = [f"{row}-{index}.png" for index in range(len(images))]
        for image, name in zip(images, names, strict=True):
            image.save(tmp_path / name)
        question = {"type": "text", "text": "What is the total? " * (1 if images else 12)}
        messages = [{"role": "user", "content": [{"type": "image"}] * len(images) + [question]}]
        rows.append({"prompt": messages, "images": names})
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=[text], images=images or None, return_tensors="pt")
        prompts.append(inputs["input_ids"][0].tolist())
        pixels.append({k: inputs[k] for k in ("pixel_values", "image_grid_thw") if k in inputs})

    run, policy, job = one_step(tmp_path, model, "--learners", learners, rows=rows)
    assert all(sample["prompt_ids"] == prompts[sample["row"]] for sample in run.completions())
    assert_step_matches(run, policy, job, pixels)
    trained = Policy(model, run.folder / "adapter")
    sample = run.completions()[0]
    before, after = (p.logprobs(sample, 1, pixels[sample["row"]]) for p in (policy, trained))
    assert not torch.allclose(before, after)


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
    try:
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    rows = [{"prompt": "The capital of France is"}]
    settings = {"max_steps": 1, "prompts_per_step": 1, "num_generations": 2}
    run = train(write_job(tmp_path, name, rows, max_completion_length=8, **settings), *ONE_PROCESS)
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert largest_gap(Policy(folder), run.completions()) < 1e-4
