"""tools/gpu_checks.sh, whose time on a card is too dear for faults of its own."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.paths import BUILD, ROOT
from support.reward_servers import python_environment
from support.sim_gpu import DryGpus, SimGpus


@pytest.fixture
def checks(tmp_path):
    """Runs the script on a machine whose nvidia-smi shows a card."""
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho A card\n")
    smi.chmod(0o755)

    def run(*arguments, **variables):
        variables = {"COHORT_BUILD": str(BUILD), "PATH": f"{tmp_path}:/usr/bin:/bin", **variables}
        command = [ROOT / "tools/gpu_checks.sh", "--python", sys.executable, *arguments]
        environment = python_environment(**variables)
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def verdicts(result):
    return [line.split()[:2] for line in result.stdout.splitlines()[1:] if line[0] != " "]


def logs_of(folder):
    (archive,) = (folder / "runs/gpu-checks").iterdir()
    with tarfile.open(archive) as packed:
        files = [member for member in packed if member.isfile()]
        return {Path(m.name).name: packed.extractfile(m).read().decode() for m in files}


def test_no_check_passes_where_cuda_sees_no_gpu(checks):
    names = ["kernels", "jobs", "steps:math", "ops", "doctor", "trl:math"]
    result = checks(*names, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert verdicts(result) == [[name, "FAILED"] for name in names]
    assert "torch sees no GPU" in result.stdout


def test_the_wrong_torch_ends_the_usual_checks_at_the_first(checks, tmp_path):
    (tmp_path / "cohort").write_text("#!/bin/sh\necho LibTorch 2.10.0\n")
    (tmp_path / "cohort").chmod(0o755)
    result = checks(COHORT_BUILD=str(tmp_path))
    others = ["doctor", "kernels", "steps:math,forms", "memcheck", "jobs"]
    others.append("steps:ragged,forms-sft,qwen3.5,mixture")
    assert verdicts(result) == [["host", "FAILED"], *([name, "NOT"] for name in others)]
    assert "Cohort needs torch 2.11.0" in result.stdout


def test_the_total_time_stops_one_check_and_names_the_rest(checks, tmp_path):
    cards = SimGpus(tmp_path / "cards")
    result = checks("--total", "5", "kernels", "ops", **cards.env)
    assert result.returncode == 1
    assert verdicts(result) == [["kernels", "STOPPED"], ["ops", "NOT"]]
    assert logs_of(tmp_path).keys() == {"kernels.log", "summary.txt"}


def test_a_step_comes_with_its_floor_its_profile_and_its_warnings(checks, tmp_path):
    cards = DryGpus(tmp_path / "cards", "90:79", SIM_GPU_SEGMENTS="0")
    result = checks("--seconds", "600", "host", "steps:small", **cards.env)
    assert verdicts(result) == [["host", "passed"], ["steps:small", "passed"]], result.stdout
    assert "no expandable segments" in result.stdout and "floor " in result.stdout
    assert "DecodeKernel<64, false>" in logs_of(tmp_path)["steps-small.log"]


@pytest.mark.parametrize("name", ["step", "jobs:math", "steps:math;id"])
def test_a_wrong_name_is_refused(checks, name):
    assert checks(name).returncode == 2
