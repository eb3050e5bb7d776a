"""The release archive, unpacked far from the checkout."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from support.paths import BUILD, ROOT
from support.programs import libraries_of, run_program
from support.training import Run, write_job


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    command = [ROOT / "tools/bundle.py", "archive", "--build", BUILD, "--output", folder]
    run_program("tar", "-C", folder, "-xf", run_program(sys.executable, *command).strip())
    (unpacked,) = [path for path in folder.iterdir() if path.is_dir()]
    run_program(unpacked / "bin/cohort-setup", sys.executable)
    return unpacked.rename(folder / "moved here")


def test_it_loads_nothing_from_the_build_and_brings_debians_libraries(prefix):
    loaded = libraries_of(prefix / "bin/cohort", prefix)
    assert not any(path.is_relative_to(BUILD.resolve()) for path in loaded.values())
    for stem in ("libcohort_runtime", "libgrpc", "libabsl", "libprotobuf", "libcurl", "libLerc"):
        folders = {path.parent for name, path in loaded.items() if name.startswith(stem)}
        assert folders == {prefix / "lib/cohort"}, stem


def test_it_trains_with_a_worker_and_a_python_reward(prefix, tiny, tmp_path):
    (tmp_path / "where.py").write_text(
        "import cohort\n"
        "def score(completions, **_):\n"
        f"    return [float(cohort.__file__.startswith({str(prefix)!r}))] * len(completions)\n"
    )
    job = write_job(tmp_path, tiny(), rewards=[{"python": "where.py:score"}])
    environment = {
        "COHORT_PYTHON": sys.executable,
        "PYTHONPATH": prefix / "share/cohort/python/src",
    }
    run_program(prefix / "bin/cohort", "train", job, "--device=cpu", cwd="/", env=environment)
    assert [line["reward"] for line in Run(tmp_path / "out").metrics] == [1, 1]


def test_a_python_without_the_pinned_wheels_is_refused(prefix, tmp_path):
    venv.create(tmp_path)
    command = [prefix / "bin/cohort-setup", tmp_path / "bin/python"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "lacks torch" in result.stderr


def test_with_another_pyarrow_it_runs_all_but_parquet(prefix, tiny, tmp_path):
    copy = shutil.copytree(prefix, tmp_path / "copy", symlinks=True, copy_function=os.link)
    venv.create(tmp_path / "venv")
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    for path in (prefix / "lib/cohort/wheels").iterdir():
        if path.name.startswith(("torch", "nvidia")):
            (site / path.name).symlink_to(path)
    (site / "pyarrow-24.0.0.dist-info").mkdir()
    (site / "pyarrow-24.0.0.dist-info/METADATA").write_text("Name: pyarrow\nVersion: 24.0.0\n")

    def run(program, *arguments):
        return subprocess.run([copy / "bin" / program, *arguments], capture_output=True, text=True)

    setup = run("cohort-setup", tmp_path / "venv/bin/python")
    assert "has pyarrow 24.0.0" in setup.stderr and "Arrow not found" in setup.stdout
    brief = ["--set=prompts_per_step=1", "--steps=1", "--warmup=0", "--device=cpu"]
    assert "step_s" in run("cohort", "bench", "sft", *brief).stdout
    (tmp_path / "rows.parquet").write_bytes(b"PAR1")
    refused = run("cohort", "check", write_job(tmp_path, tiny(), dataset={"path": "rows.parquet"}))
    assert refused.returncode == 2 and "need the pyarrow" in refused.stderr


def test_the_bundle_fits_its_limit_and_its_tests_load_their_libraries(tmp_path):
    command = [ROOT / "tools/bundle.py", "bundle", "--build", BUILD, "--output", tmp_path]
    run_program(sys.executable, *command)
    bundle = tmp_path / "cohort-bundle"
    run_program(bundle / "bin/cohort-setup", sys.executable)
    build = bundle / "share/cohort/build"
    for program in (build / "test/kernels_test", build / "benchmark/kernels_benchmark"):
        assert "libcudnn.so.9" in libraries_of(program, bundle)
    for program in ("scheduler_test", "learner_test"):
        assert "PASSED" in run_program(build / "test" / program, cwd=build.parent)
