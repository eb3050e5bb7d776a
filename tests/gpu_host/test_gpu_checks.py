"""tools/gpu_checks.sh, whose time on a card is too dear for faults of its own."""

import subprocess
import sys

import pytest
from support.paths import BUILD, ROOT
from support.reward_servers import python_environment
from support.stand_in import StandIn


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


def test_no_check_passes_where_cuda_sees_no_gpu(checks):
    names = ["kernels", "jobs", "steps:math", "ops", "doctor", "ways:mixture", "trl"]
    result = checks(*names, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert verdicts(result) == [[name, "FAILED"] for name in names]
    assert "torch sees no GPU" in result.stdout


def test_the_total_time_stops_one_check_and_names_the_rest(checks, tmp_path):
    cards = StandIn(tmp_path / "cards", "90:79")
    result = checks("--total", "3", "ways:math", "ops", **cards.env)
    assert result.returncode == 1
    assert verdicts(result) == [["ways:math", "STOPPED"], ["ops", "NOT"]]
    assert "default" in (tmp_path / "runs/gpu-checks/ways-math.log").read_text()


@pytest.mark.parametrize("name", ["step", "jobs:math", "steps:math;id"])
def test_a_wrong_name_is_refused(checks, name):
    assert checks(name).returncode == 2
