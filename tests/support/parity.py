"""One training step from a random adapter, held against transformers and PEFT."""

import json

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from support.reference import (
    KEEP_GRADIENT,
    Policy,
    Step,
    random_adapter,
    relative_error,
    saved_adapter,
    saved_gradient,
)
from support.training import train, write_job

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def published_model():
    """The folder of SmolLM2's real weights."""
    try:
        patterns = ["*.json", "model.safetensors"]
        return huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=patterns)
    except OSError as error:
        pytest.skip(f"{SMOLLM2} cannot be downloaded: {error}")


def picture_rows(folder, model, sizes, repeats=1):
    """A row for each list of sizes. Also returns the processor's pixels and ids for each."""
    processor, random = transformers.AutoProcessor.from_pretrained(model), np.random.default_rng(0)
    rows, pixels, prompts = [], [], []
    for row, own in enumerate(sizes):
        images = [Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in own]
        names = [f"{row}-{index}.png" for index in range(len(images))]
        for image, name in zip(images, names, strict=True):
            image.save(folder / name)
        question = {"type": "text", "text": "What is the total? " * (repeats if images else 12)}
        messages = [{"role": "user", "content": [{"type": "image"}] * len(images) + [question]}]
        rows.append({"prompt": messages, "images": names})
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(
            text=[text],
            images=[images] if images else None,
            return_tensors="pt",
            add_special_tokens=False,
        )
        prompts.append(inputs["input_ids"][0].tolist())
        pixels.append({k: inputs[k] for k in ("pixel_values", "image_grid_thw") if k in inputs})
    return rows, pixels, prompts


def assert_loads_in_peft(run, model):
    """PEFT makes just the modules that the file has, and gives each its tensors."""
    loaded = peft.get_peft_model_state_dict(
        Policy(model, run.folder / "adapter").model, save_embedding_layers=False
    )
    assert relative_error(saved_adapter(run.folder / "adapter"), loaded) == 0


def assert_same_run(ours, theirs, error=1e-4):
    def tokens(run):
        return [(line["step"], line["row"], line["completion_ids"]) for line in run.completions()]

    assert tokens(ours) == tokens(theirs)
    for name in ("loss", "grad_norm", "entropy"):
        mine, others = ([line[name] for line in run.metrics] for run in (ours, theirs))
        assert mine == pytest.approx(others, rel=1e-4, abs=1e-6), name
    adapters = [saved_adapter(run.folder / "adapter") for run in (ours, theirs)]
    assert relative_error(*adapters) < error
    torch.testing.assert_close(*adapters, rtol=0, atol=error)
