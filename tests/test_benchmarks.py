"""The benchmarks that the docs name still run. At these sizes their figures mean nothing."""

import json
import sys

import pytest
from support.paths import BUILD, COHORT, ROOT
from support.programs import run_program
from support.reward_servers import python_environment


def run(*command):
    return run_program(*command, env=python_environment())


def test_the_leader_serves_simulated_workers():
    sizes = ["--workers=2", "--steps=2", "--tokens=8"]
    report = json.loads(run(BUILD / "benchmark/leader_benchmark", "run", *sizes))
    assert report["completion_tokens_per_s"] * report["seconds"] == pytest.approx(2 * 2 * 8 * 8)


def test_the_simulation_places_a_job_on_all_its_gpus():
    sizes = ["--gpus=2", "--steps=1", "--set=prompts_per_step=2"]
    report = json.loads(run(BUILD / "benchmark/scaling_benchmark", "run", "math", *sizes))
    assert report["gpus"] == 2 and report["time/learn"] > 0


def test_each_kernel_is_timed_against_its_ceiling(tmp_path):
    out = tmp_path / "kernels.json"
    flags = ["--benchmark_min_time=0", f"--benchmark_out={out}"]
    run(BUILD / "benchmark/kernels_benchmark", "cpu", *flags)
    rows = json.loads(out.read_text())["benchmarks"]
    timed = {row["name"].split("/")[0] for row in rows if row["of_ceiling"] > 0}
    assert len(timed) == len(rows)
    assert {"sample", "loss", "decode_attention", "packed_attention"} <= timed


@pytest.mark.parametrize(
    ("script", "sizes", "words"),
    [
        ("slow_reward.py", ["--pairs=1", "--steps=1"], "the delay costs"),
        ("episodes.py", ["--groups=1", "--warmup=0", "--tokens=2", "--delay=0.01"], "8 episodes"),
    ],
)
def test_a_script_trains_its_job(tiny, script, sizes, words):
    program = [sys.executable, ROOT / "bench" / script, "--cohort", COHORT]
    assert words in run(*program, "--model", tiny(), *sizes)
