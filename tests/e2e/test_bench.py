"""`cohort bench` runs the workloads that it says it does."""

import json

import pytest
from support.paths import COHORT
from support.programs import run_program


def cohort(*arguments):
    return json.loads(run_program(COHORT, *arguments, "--json"))


# The floors on an H100 were worked out apart from this code.
@pytest.mark.parametrize(
    ("workload", "prompt_tokens", "floor"),
    [("math", 256, 3.63), ("ragged", 256, 5.98), ("forms", 1024, 1.76)],
)
def test_prompts_and_floors(tmp_path, workload, prompt_tokens, floor):
    flags = ("--steps=0", "--warmup=0", "--tflops=672", "--tb-per-s=3.02", "--keep", tmp_path)
    assert cohort("bench", workload, *flags)["floor_s"] == pytest.approx(floor, abs=0.01)
    counts = cohort("check", tmp_path / "job.yaml")["prompt_tokens"]
    assert counts["min"] == counts["max"] == prompt_tokens


def test_the_floor_of_sft_is_a_forward_and_a_backward_pass(tmp_path):
    flags = ("--steps=0", "--warmup=0", "--tflops=1", "--tb-per-s=1", "--keep", tmp_path)
    floor = cohort("bench", "sft", *flags)
    counts = cohort("check", tmp_path / "job.yaml")
    rows = counts["rows"] / 8
    assert (counts["prompt_tokens"]["total"], counts["target_tokens"]) == (1280 * rows, 512 * rows)
    body, head = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 576 * 49152
    attention = 3.5 * 30 * 4 * 576 * 8 * 160**2 / 2
    assert floor["floor_s"] == pytest.approx((4 * (1280 * body + 512 * head) + attention) / 1e12)
    assert floor["rollout_floor_s"] == 0


def test_a_step_is_timed():
    brief = ("prompts_per_step=1", "num_generations=2", "benchmark.completion_lengths=[1,2]")
    flags = ("--device=cpu", "--workers=0", "--steps=1", "--warmup=0")
    result = cohort("bench", "small", *flags, *(f"--set={setting}" for setting in brief))
    parts = [result[name] for name in ("rollout_s", "learn_s", "sync_s")]
    assert min(parts) > 0
    assert result["step_s"] == pytest.approx(sum(parts))
    assert result["logprob_gap"] < 1e-4
    assert result["peak_gpu_gib"] == 0
    # A CPU's ceilings are measured. The prompt's 96 tokens and the samples' 3 are learned from.
    body, head = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 576 * 49152
    arithmetic = result["learn_floor_s"] * result["tflops"] * 1e12
    assert arithmetic == pytest.approx(4 * (99 * body + 3 * head), rel=0.05)
    assert result["times_floor"] == pytest.approx(result["step_s"] / result["floor_s"])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_profile_has_the_ops_of_one_step_in_every_process(workers):
    brief = ("prompts_per_step=1", "num_generations=2", "benchmark.completion_lengths=[1,3]")
    flags = ("--device=cpu", f"--workers={workers}", "--steps=1", "--warmup=1", "--profile")
    result = cohort("bench", "small", *flags, *(f"--set={setting}" for setting in brief))
    calls = {entry["name"]: entry["calls"] for entry in result["profile"]}
    assert (calls["Sample"], calls["DecodeAttention"]) == (3, 3 * 30)
    assert calls["PackedAttentionBackward"] == 30
    seconds = [entry["seconds"] for entry in result["profile"]]
    assert seconds == sorted(seconds, reverse=True)
    assert 0 < sum(seconds) <= result["step_s"]
