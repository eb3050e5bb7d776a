"""Cohort takes the fastest kernel that passes its check, and keeps it."""

import json
import re

import pytest
from support.gpu_parity import check_step, write_step
from support.parity import picture_rows
from support.sim_gpu import DryGpus, SimGpus
from support.training import write_job

HOPPER = "90:79"
OWN, FLASH, CUDNN = "Cohort's kernel", "flash attention", "cuDNN"


def attention(log, place="training"):
    (kernel,) = set(re.findall(rf"attention on cuda.*{place}: ([^;.\n]+)", log))
    return kernel


def kernels_that_trained(cards):
    """Those with more launches than a check and a contest make."""
    marks = {CUDNN: "cuDNN", FLASH: "flash_bwd_dq_dk_dv", OWN: "StatisticsKernel"}
    return {name for name, mark in marks.items() if cards.launches_of(mark) > 20}


@pytest.fixture
def job(tmp_path, tiny):
    settings = {"benchmark": {"completion_lengths": [70] * 4}, "max_completion_length": 70}
    return write_job(
        tmp_path, tiny("gemma3"), max_steps=8, lr_scheduler_type="constant", **settings
    )


@pytest.mark.parametrize(
    ("card", "slow", "winner"),
    [
        (HOPPER, "", CUDNN),
        (HOPPER, "cuDNN", FLASH),
        (HOPPER, "cuDNN,flash", OWN),
        ("80:79", "", FLASH),
        ("86:23.6", "flash_bwd", OWN),
    ],
)
def test_the_fastest_attention_runs_and_is_named(tmp_path, job, card, slow, winner):
    cards = DryGpus(tmp_path / "gpus", card, SIM_GPU_SLOW=slow)
    log = cards.train(job).log
    assert attention(log) == winner
    assert attention(log, "prefill") == (OWN if slow.endswith("flash") else FLASH)
    assert kernels_that_trained(cards) == {winner}


@pytest.mark.parametrize(("slow", "rows"), [("", 64), ("Dequantize", 256), ("ProductKernel", 0)])
def test_the_faster_quantised_product_runs(tmp_path, tiny, slow, rows):
    settings = {"benchmark": {"completion_lengths": [40] * 4}, "max_completion_length": 40}
    job = write_job(tmp_path, tiny(), load_in_4bit=True, **settings)
    cards = DryGpus(tmp_path / "gpus", SIM_GPU_SLOW=slow)
    assert f"Up to {rows} rows are multiplied from codes" in cards.train(job).log
    assert (cards.launches_of("ProductKernel") > 100) == (rows > 0)


def test_a_machine_remembers_the_winner_for_that_card_and_shape(tmp_path, job):
    cache = {"COHORT_CACHE_DIR": str(tmp_path / "cache")}

    def winner(name, card, *flags, **variables):
        cards = DryGpus(tmp_path / name, card, **cache, **variables)
        return attention(cards.train(job, f"--set=output_dir={name}/out", *flags).log)

    assert winner("timed", "86:23.6", SIM_GPU_SLOW="flash") == OWN
    assert winner("remembered", "86:23.6") == OWN
    assert winner("another card", "89:23.6") == FLASH
    assert winner("another shape", "86:23.6", "--set=prompts_per_step=2") == FLASH


@pytest.mark.parametrize("flags", [[], ["--workers=1"]], ids=["one process", "with a worker"])
def test_a_resumed_run_keeps_its_kernels_on_a_machine_that_would_choose_others(
    tmp_path, job, flags
):
    cards = ["86:23.6"] * (1 + len(flags))
    run = DryGpus(tmp_path / "first", *cards, SIM_GPU_SLOW="flash").train(job, *flags)
    assert json.loads((run.checkpoint(8) / "state.json").read_text())["kernel_winners"] == {
        "Simulated 86: attention in training": OWN,
        "Simulated 86: attention in prefill": OWN,
    }
    log = DryGpus(tmp_path / "second", *cards).train(job, *flags, "--set=max_steps=9").log
    assert attention(log) == attention(log, "prefill") == OWN


def test_a_folder_that_cannot_be_written_only_costs_the_timing(tmp_path, job):
    cards = DryGpus(tmp_path / "gpus", COHORT_CACHE_DIR=str(job))
    assert attention(cards.train(job).log) == FLASH


@pytest.mark.parametrize(
    ("card", "wrong", "winner"),
    [
        (HOPPER, "cuDNN", FLASH),
        (HOPPER, "cuDNN,flash", OWN),
        ("86:23.6", "flash_attention_back", OWN),
    ],
)
def test_a_wrong_library_gives_way_and_the_step_is_right(tmp_path, tiny, card, wrong, winner):
    cards = SimGpus(tmp_path / "gpus", card, SIM_GPU_WRONG=wrong)
    log = check_step(cards, tmp_path, tiny(), "bfloat16").log
    assert attention(log) == winner
    assert re.search(rf"warning: {CUDNN if card == HOPPER else FLASH} is left out.* differs", log)


def test_a_wrong_flash_attention_gives_way_in_the_tower_too(tmp_path, tiny):
    rows, pixels, _ = picture_rows(tmp_path, tiny("qwen3_vl"), [[(67, 131)], [(97, 33)]])
    cards = SimGpus(tmp_path / "gpus", SIM_GPU_WRONG="flash")
    settings = {"rows": rows, "pixels": pixels, "adapter": {"target_modules": "all-linear"}}
    run = check_step(cards, tmp_path, tiny("qwen3_vl"), "bfloat16", **settings)
    assert attention(run.log, "the tower") == "memory-efficient attention"


def test_a_wrong_grouped_product_gives_way(tmp_path, tiny):
    job, _ = write_step(tmp_path, tiny("qwen3_moe"), "bfloat16")
    run = SimGpus(tmp_path / "gpus", HOPPER, SIM_GPU_WRONG="_grouped_mm").train(job)
    assert "Experts in prefill and training: cuBLAS for each" in run.log
    assert run.metrics[0]["logprob_gap_exp"] < 1.05


def test_a_library_that_faults_on_the_card_is_left_out_from_then_on(tmp_path, tiny):
    job, _ = write_step(tmp_path, tiny(), "bfloat16")
    cards = SimGpus(tmp_path / "gpus", SIM_GPU_FAULT="flash")
    assert "Run the job again" in cards.train(job, code=1).log
    assert attention(cards.train(job).log) == OWN


def test_a_wrong_kernel_of_cohorts_own_stops_the_job_and_is_named(tmp_path, tiny):
    job = write_job(tmp_path, tiny())
    cards = SimGpus(tmp_path / "gpus", SIM_GPU_WRONG="SampleKernel,NormBackwardKernel")
    log = cards.train(job, code=1).log
    assert "the kernel check failed on GPU 0 (Simulated 86)" in log
    assert set(re.findall(r"(\w+) differs from its twin", log)) == {"norm", "sample"}
    assert "--kernels reference" in log and "step" not in log
    assert len(cards.train(job, "--kernels=reference").metrics) == 2


def test_a_driver_without_expandable_segments(tmp_path, tiny):
    cards = SimGpus(tmp_path / "gpus", SIM_GPU_SEGMENTS="0")
    assert "no expandable segments" in check_step(cards, tmp_path, tiny(), "float32").log
