"""The benchmarks' workloads at full size on simulated cards, with the real cuDNN's plans."""

import json

import pytest
from support.sim_gpu import DryGpus

ONE_STEP = ("--warmup=0", "--steps=1", "--json")


@pytest.mark.parametrize("workload", ["forms", "math", "ragged", "forms-sft", "qwen3.5", "mixture"])
def test_on_an_h100_all_of_training_attends_with_cudnn(tmp_path, workload):
    cards = DryGpus(tmp_path / "gpus", "90:79")
    log = cards.run("bench", workload, *ONE_STEP).stderr
    assert "(Simulated 90), training: cuDNN" in log
    assert log.count("cuDNN") == 1, log
    # The others run only in the contest, once to load and three times against the clock.
    passes = 2 if workload == "forms" else 1
    assert cards.launches_of("flash_bwd_dq_dk_dv") <= 4 * passes
    assert cards.launches_of("StatisticsKernel") <= 4
    assert cards.counts["cuDNN"] > 2 * 4 + 2 * 8
    if workload == "forms":
        others = "prefill: flash attention; decoding: Cohort's kernel; the tower: flash attention"
        assert others in log


def test_forms_fits_a_small_card_without_expandable_segments(tmp_path):
    cards = DryGpus(tmp_path / "gpus", "89:23.6", SIM_GPU_SEGMENTS="0")
    assert json.loads(cards.run("bench", "forms", "--warmup=1", "--steps=1", "--json").stdout)


@pytest.mark.parametrize("flags", [[], ["--workers=1"]], ids=["one process", "with a worker"])
def test_a_profile_counts_each_kernel_of_one_step(tmp_path, flags):
    cards = DryGpus(tmp_path / "gpus", *["86:23.6"] * (1 + len(flags)))
    result = json.loads(
        cards.run("bench", "small", "--steps=3", "--profile", "--json", *flags).stdout
    )
    calls = {entry["name"]: entry["calls"] for entry in result["profile"]}
    assert [count for name, count in calls.items() if name.startswith("SampleKernel")] == [32]
    assert calls["DecodeKernel<64, false>"] == 32 * 30
    assert sum(entry["seconds"] for entry in result["profile"]) < result["step_s"]
