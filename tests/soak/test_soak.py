"""The long form: COHORT_SOAK_FAULTS=2000 COHORT_SOAK_SEED=1 pytest -s tests/soak"""

import os
import subprocess
import sys

import pytest
from support.paths import ROOT
from support.programs import program

FAULTS = int(os.environ.get("COHORT_SOAK_FAULTS", "6"))
SEED = int(os.environ.get("COHORT_SOAK_SEED", "8"))
# Whatever the soak mounts, connects or starts ends with it, and it needs no privileges.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--mount",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


@pytest.mark.timeout(600 + 30 * FAULTS)
def test_no_job_is_lost_and_no_step_doubled_under_random_faults(tmp_path, tiny):
    trial = [*ISOLATED, program("ip"), "link", "add", "name", "hub", "type", "bridge"]
    if (result := subprocess.run(trial, capture_output=True, text=True)).returncode != 0:
        pytest.skip(f"this machine gives no namespaces: {result.stderr.strip()}")
    soak = [sys.executable, "-u", "-m", "soak.soak", tmp_path, tiny(), str(FAULTS), str(SEED)]
    path = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "python/src")])
    result = subprocess.run([*ISOLATED, *soak], env=os.environ | {"PYTHONPATH": path})
    assert result.returncode == 0, f"the processes' logs are in {tmp_path}/logs"
