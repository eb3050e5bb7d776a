"""One step on a GPU, held against transformers and PEFT in float32."""

import json

import torch

from support.reference import (
    KEEP_GRADIENT,
    Policy,
    Step,
    random_adapter,
    relative_error,
    saved_gradient,
)
from support.training import QUESTIONS, write_job

# Samples end at different times and cross pages of the cache, so the decode graph changes.
UNEVEN = {"benchmark": {"completion_lengths": [1, 7, 33, 70]}, "max_completion_length": 70}
# The largest gap of a log-prob, and the gradient's error. bfloat16 keeps 8 bits of every value.
BOUNDS = {"float32": (1e-4, 1e-4), "bfloat16": (0.1, 0.05)}


def write_step(folder, model, dtype, rows=QUESTIONS, plain=None, adapter=None, **settings):
    """One step's job and its policy, from a random adapter. `plain` is a quantised base's twin."""
    start = random_adapter(plain or model, folder / "start", **(adapter or {}))
    settings = {"max_steps": 1, "prompts_per_step": 2, **UNEVEN, **KEEP_GRADIENT, **settings}
    job = write_job(folder, model, rows, dtype=dtype, lora={"init_from": start}, **settings)
    return job, Policy(plain or model, start)


def _results(policy, samples, settings, pixels):
    """The samples' log-probs end to end, and the step's gradient."""
    logprobs = [policy.logprobs(s, pixels=pixels and pixels[s["row"]]) for s in samples]
    return torch.cat(logprobs).float(), policy.gradient(Step(samples, settings, logprobs).loss())


def check_step(cards, folder, model, dtype, *flags, pixels=None, **settings):
    job, policy = write_step(folder, model, dtype, **settings)
    run = cards.train(job, *flags, device="cuda")
    samples, settings = run.completions(), json.loads(job.read_text())
    exact, gradient = _results(policy, samples, settings, pixels)
    gaps = torch.tensor([x for sample in samples for x in sample["logprobs"]]) - exact
    gap, (most_gap, most_error) = gaps.abs().max(), BOUNDS[dtype]
    if dtype == "bfloat16" and "qwen3_5" in policy.model.config.model_type:
        # With random weights a long-lived state magnifies every rounding, and a few tokens' most.
        # So Cohort's must be no worse than transformers' own, over all tokens.
        rounded = Policy(model, folder / "start", torch.bfloat16)
        logprobs, theirs = _results(rounded, samples, settings, pixels)
        gap, most_gap = gaps.norm(), (logprobs - exact).norm()
        most_error = relative_error(theirs, gradient)
    error = relative_error(saved_gradient(run.checkpoint(1)), gradient)
    assert gap < most_gap, f"the sampler's log-probs differ by {gap}"
    assert error < most_error, f"the gradient differs by {error}"
    return run
