"""`cmake --install`, and what it installs."""

import shlex

import pytest
from support.paths import BUILD, ROOT
from support.programs import libraries_of, run_program


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that was moved afterwards."""
    folder = tmp_path_factory.mktemp("install")
    run_program("cmake", "--install", BUILD, "--prefix", folder / "first")
    yield (folder / "first").rename(folder / "moved here")
    run_program("cmake", "-E", "rm", "-r", folder)  # It may hold a copy of the wheels.


def test_the_installed_program_loads_nothing_from_the_checkout(prefix):
    loaded = libraries_of(prefix / "bin/cohort", prefix).values()
    assert prefix / "lib/cohort/libcohort_runtime.so" in loaded
    for folder in (ROOT, BUILD.resolve(), (ROOT / ".deps").resolve()):
        assert [path for path in loaded if path.is_relative_to(folder)] == []


def test_the_image_gets_the_packages_that_the_program_needs(prefix):
    packages = run_program(ROOT / "deploy/system_packages.sh", prefix).split()
    assert "libc6" in packages
    assert any(name.startswith("libgrpc++") for name in packages)
    assert not any(name.endswith("-dev") for name in packages)


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("cohort compl", ["completion"]),
        ("cohort completion ", ["bash", "zsh", "fish"]),
        ("cohort completion bash --log", ["--log-json"]),
    ],
)
def test_bash_completes(prefix, line, offers):
    words = line.split(" ")
    script = f"""
        source {shlex.quote(str(prefix / "share/bash-completion/completions/cohort"))}
        COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
        _cohort; echo "${{COMPREPLY[@]}}"
    """
    assert run_program("bash", "-c", script).split() == offers
