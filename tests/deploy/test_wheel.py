"""The wheel, in a new environment that borrows this one's torch. `make test-wheel` does not."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.paths import BUILD, ROOT
from support.programs import run_program
from support.training import Run, write_job


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = ("-m", "hatchling", "build", "--target=wheel", f"--directory={folder}")
    run_program(sys.executable, *build, cwd=ROOT, env=os.environ | {"COHORT_BUILD": str(BUILD)})
    venv.create(folder / "env")
    pip = ("-m", "pip", "--python", folder / "env/bin/python", "install", "--no-index", "--no-deps")
    run_program(sys.executable, *pip, *folder.glob("*.whl"), env={})
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    yield folder / "env"
    shutil.rmtree(folder)


def test_it_trains_with_a_python_reward_and_nothing_on_the_path(home, tiny, tmp_path):
    (tmp_path / "where.py").write_text(
        "import sys\n"
        "def score(completions, **_):\n"
        f"    return [float(sys.prefix == {str(home)!r})] * len(completions)\n"
    )
    job = write_job(tmp_path, tiny(), rewards=[{"python": "where.py:score"}])
    run_program(home / "bin/cohort", "train", job, "--device=cpu", cwd="/", env={"PATH": ""})
    assert [line["reward"] for line in Run(tmp_path / "out").metrics] == [1, 1]


def test_it_takes_from_the_system_only_what_manylinux_promises(home):
    script = (
        "import cohort._launcher, os; path, environment = cohort._launcher.find_program();"
        "os.execve('/usr/bin/ldd', ['ldd', path], environment)"
    )
    listing = run_program(home / "bin/python", "-c", script, env={})
    assert "not found" not in listing
    loaded = [Path(path) for path in re.findall(r"=> (.*) \(0x", listing)]
    system = {path.name.split(".so")[0] for path in loaded if "site-packages" not in path.parts}
    promised = "libc libm libmvec libdl librt libpthread libresolv libutil libgcc_s libstdc++ libz"
    assert {"libc"} <= system <= set(promised.split())


def test_its_tag_names_the_oldest_system_that_runs_it(home):
    (wheel,) = home.parent.glob("*.whl")
    report = run_program(sys.executable, "-m", "auditwheel", "show", wheel)
    tag = re.search(r'constrains\s+the\s+platform\s+tag\s+to\s+"(\w+)"', report)[1]
    assert wheel.stem.endswith(tag)


def test_another_torch_gives_one_message(home, tmp_path):
    (tmp_path / "torch-2.9.0.dist-info").mkdir()
    (tmp_path / "torch-2.9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.9.0\n")
    command = [home / "bin/cohort", "--version"]
    result = subprocess.run(command, env={"PYTHONPATH": tmp_path}, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "has 2.9.0" in line
    assert line.endswith("torch==2.11.0")
