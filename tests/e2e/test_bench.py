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


def test_a_step_is_timed():
    brief = ("prompts_per_step=1", "num_generations=2", "benchmark.completion_lengths=[1,2]")
    flags = ("--device=cpu", "--workers=0", "--steps=1", "--warmup=0")
    result = cohort("bench", "small", *flags, *(f"--set={setting}" for setting in brief))
    parts = [result[name] for name in ("rollout_s", "learn_s", "sync_s")]
    assert min(parts) > 0
    assert result["step_s"] == pytest.approx(sum(parts))
    assert result["logprob_gap"] < 1e-4
    assert result["peak_gpu_gib"] == 0
