"""Mixtures of experts: routing replay, and the ways that checkpoints hold experts."""

import contextlib
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import quantized
from support.job_service import cohort
from support.parity import TEMPERATURE, assert_step_matches, one_step
from support.reference import (
    KEEP_GRADIENT,
    Policy,
    Step,
    random_adapter,
    relative_error,
    saved_gradient,
)
from support.tiny_models import load_reference, tiny_model
from support.training import ONE_PROCESS, train, write_job


@contextlib.contextmanager
def routers_of(policy, hook):
    routers = [m for m in policy.model.modules() if type(m).__name__.endswith("TopKRouter")]
    handles = [router.register_forward_hook(hook) for router in routers]
    yield
    for handle in handles:
        handle.remove()


@pytest.mark.parametrize("replay", [None, False], ids=["by default", "turned off"])
def test_the_learner_takes_the_experts_that_the_sampler_chose(tmp_path, tiny, replay):
    """In a step's second iteration, the adapter would choose others."""
    model, rate = tiny("qwen3_5_moe_text"), 0.03
    settings = {"learning_rate": rate, "routing_replay": replay, "kv_cache_tokens": 256}
    (tmp_path / "once").mkdir()
    once, _, _ = one_step(tmp_path / "once", model, *ONE_PROCESS, **settings)
    run, sampler, job = one_step(tmp_path, model, "--learners=2", num_iterations=2, **settings)
    samples, learner, choices = run.completions(), Policy(model, once.checkpoint(1)), []
    with routers_of(sampler, lambda _, __, output: choices.append(output[2])):
        for sample in samples:
            sampler.logprobs(sample)

    def take_the_samplers(_, __, output):
        chosen = choices.pop(0)
        return output[0], output[0].gather(1, chosen).softmax(1), chosen

    def error():
        logprobs = [learner.logprobs(sample, TEMPERATURE) for sample in samples]
        theirs = learner.gradient(Step(samples, job, logprobs).loss())
        return relative_error(saved_gradient(run.checkpoint(1)), theirs)

    with routers_of(learner, take_the_samplers):
        replayed = error()
    right, wrong = (error(), replayed) if replay is False else (replayed, error())
    assert right < 1e-3
    assert wrong > 0.05


def test_experts_in_one_tensor_and_more_than_256_of_them(tmp_path):
    shape = {"num_experts": 300, "moe_intermediate_size": 8, "norm_topk_prob": True}
    model = tiny_model("qwen3_moe", tmp_path / "model", **shape)
    tensors = {n: t.contiguous() for n, t in load_reference(model).state_dict().items()}
    assert tensors.keys() != load_file(model / "model.safetensors").keys()
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    assert_step_matches(*one_step(tmp_path, model))


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_moe"], ids=["apart", "in one tensor"])
def test_load_in_4bit_quantises_the_experts_as_bitsandbytes_would(tmp_path, tiny, family):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    plain = shutil.copytree(tiny(family), tmp_path / "plain")
    tensors = load_file(plain / "model.safetensors")
    for name, tensor in tensors.items():
        if ".layers." in name and "_proj" in name:
            tensors[name] = dequantize_4bit(*quantize_4bit(tensor, quant_type="nf4"))
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    run, _, job = one_step(tmp_path, tiny(family), *ONE_PROCESS, load_in_4bit=True)
    assert_step_matches(run, Policy(plain, tmp_path / "start"), job)

    cohort("export", run.folder, tmp_path / "merged", "--merge")
    theirs = Policy(plain, run.folder / "adapter").model.merge_and_unload()
    torch.testing.assert_close(
        load_reference(tmp_path / "merged").state_dict(), theirs.state_dict()
    )


def test_experts_in_block_fp8(tmp_path):
    wide = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    original = tiny_model("qwen3_moe", tmp_path / "original", head_dim=64, **wide)
    model, plain = quantized.fp8(original, tmp_path)
    start = random_adapter(original, tmp_path / "start")
    settings = {"max_steps": 1, "temperature": TEMPERATURE, "lora": {"init_from": start}}
    run = train(write_job(tmp_path, model, **settings, **KEEP_GRADIENT), *ONE_PROCESS)
    assert_step_matches(run, Policy(plain, start), {})


def test_a_group_whose_routing_would_not_fit_in_a_message_is_refused(tmp_path, tiny):
    job = write_job(tmp_path, tiny("qwen3_moe"), num_generations=4096, max_completion_length=20000)
    assert "or set routing_replay: false" in cohort("check", job, code=2).stderr
