"""LoRA on the vision towers and their mergers, against PEFT."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.job_service import cohort
from support.parity import assert_loads_in_peft, assert_step_matches, one_step, picture_rows
from support.reference import Policy, saved_adapter
from support.tiny_models import load_reference
from support.training import ONE_PROCESS, train, write_job

SIZES = [[(67, 131)], [(97, 33), (150, 111)], []]


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("qwen3_vl", "all-linear"),
        ("qwen3_vl", r".*merger.*linear_fc2"),
        ("qwen3_vl", ["qkv"]),
        ("qwen3_5", "all-linear"),
        ("qwen2_5_vl", "all-linear"),
        ("gemma3_vision", "all-linear"),
        ("gemma3_vision", ["v_proj"]),
    ],
)
def test_the_gradient_is_pefts_and_the_adapter_merges(tmp_path, tiny, family, modules):
    rows, pixels, _ = picture_rows(tmp_path, tiny(family), SIZES)
    settings = {"adapter": {"target_modules": modules}, "gradient_checkpointing": "5" in family}
    run, policy, job = one_step(tmp_path, tiny(family), *ONE_PROCESS, rows=rows, **settings)
    assert any(".vis" in name for name in saved_adapter(run.folder / "adapter"))
    samples = run.completions()
    assert {bool(pixels[sample["row"]]) for sample in samples} == {False, True}
    assert_step_matches(run, policy, job, pixels)
    assert_loads_in_peft(run, tiny(family))

    cohort("export", run.folder, tmp_path / "merged", "--merge")
    theirs = Policy(tiny(family), run.folder / "adapter").model.merge_and_unload()
    torch.testing.assert_close(
        load_reference(tmp_path / "merged").state_dict(), theirs.state_dict()
    )


@pytest.mark.parametrize("flags", [ONE_PROCESS, ("--workers=1",)], ids=["in turn", "apart"])
def test_the_sampler_sees_each_step_s_tower_and_the_reference_none(tmp_path, tiny, flags):
    """Both steps have the same image, so features kept from the first would show."""
    model = tiny("qwen3_vl")
    rows, pixels, _ = picture_rows(tmp_path, model, SIZES[:1])
    settings = {"learning_rate": 0.05, "save_steps": 1, "prompts_per_step": 1, "beta": 0.1}
    lora = {"r": 4, "target_modules": "vision, merger"}
    run = train(write_job(tmp_path, model, rows, lora=lora, **settings), *flags)
    assert all(".visual." in name for name in saved_adapter(run.checkpoint(1)))
    logged, trained, base = (
        torch.cat([read(sample) for sample in run.completions(2)])
        for read in (
            lambda sample: torch.tensor(sample["logprobs"]),
            lambda sample: Policy(model, run.checkpoint(1)).logprobs(sample, 1, pixels[0]),
            lambda sample: Policy(model).logprobs(sample, 1, pixels[0]),
        )
    )
    torch.testing.assert_close(logged, trained, atol=1e-4, rtol=0)
    gap = base - trained
    assert gap.abs().max() > 0.01
    assert run.metrics[1]["kl"] == pytest.approx((gap.exp() - gap - 1).mean().item(), rel=1e-2)


def test_the_tower_is_frozen_by_default_and_stays_so_in_a_run_that_goes_on(tmp_path, tiny):
    def adapts_tower(job, *flags):
        run = train(job, *ONE_PROCESS, *flags)
        return any(".visual." in name for name in saved_adapter(run.folder / "adapter"))

    job = write_job(tmp_path, tiny("qwen3_vl"), max_steps=1)
    everything = "--set=lora.target_modules=all-linear"
    assert not adapts_tower(job)
    assert not adapts_tower(job, everything, "--set=max_steps=2")
    shutil.rmtree(tmp_path / "out")
    assert adapts_tower(job, everything)


@pytest.mark.parametrize(
    ("family", "module", "message"),
    [
        ("qwen3", "lm_head", "takes only all-linear, q_proj, k_proj"),
        ("qwen3", "vision", "up_proj, down_proj."),
        ("gemma3_vision", "merger", "vision, vision.q_proj"),
        ("qwen3_moe", "experts", "routed experts stay frozen"),
    ],
)
def test_a_module_that_the_model_lacks_is_refused(tmp_path, tiny, family, module, message):
    job = write_job(tmp_path, tiny(family), lora={"target_modules": ["q_proj", module]})
    error = cohort("check", job, code=2).stderr
    assert f'lora.target_modules has "{module}"' in error
    assert message in error


def test_gemma_3_s_text_needs_no_tower_and_is_the_same_base_without_one(tmp_path, tiny):
    model = shutil.copytree(tiny("gemma3_vision"), tmp_path / "model")
    job = write_job(tmp_path, model, max_steps=1)
    train(job, *ONE_PROCESS)
    tensors = load_file(model / "model.safetensors")
    save_file({n: t for n, t in tensors.items() if "language" in n}, model / "model.safetensors")
    assert len(train(job, *ONE_PROCESS, "--set=max_steps=2").metrics) == 2

    rows, _, _ = picture_rows(tmp_path, model, SIZES[:1])
    job = write_job(tmp_path, model, rows, output_dir="pictures")
    assert "lacks the vision tower's weights" in train(job, *ONE_PROCESS, code=2).log
