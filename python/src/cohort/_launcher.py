"""Finds the `cohort` program, and the libraries in other wheels that it loads."""

import importlib.util
import os
import shutil
import signal
import sys
from importlib import metadata
from pathlib import Path

_PREFIX = Path(__file__).parent / "_program"  # Only the wheel of `make wheel` has it.


class InstallError(RuntimeError):
    """The program, or a library that it needs, is not in this environment."""


def _check_pins() -> None:
    lines = (_PREFIX / "share/cohort/requirements/runtime.txt").read_text().splitlines()
    for pin in (line for line in lines if not line.startswith("#")):
        name, wanted = pin.split("==")
        found = next((package.version for package in metadata.distributions(name=name)), "none")
        if found not in (wanted, f"{wanted}+cu130"):
            build = " for CUDA 13.0" if name == "torch" else ""
            raise InstallError(
                f"Cohort is built against {name} {wanted}{build}, but this environment has {found}."
                f" Run: {sys.executable} -m pip install --force-reinstall {pin}"
            )


def _library_folders() -> list[str]:
    folders = []
    for package, pattern in (("torch", "lib"), ("nvidia", "*/lib"), ("pyarrow", "")):
        spec = importlib.util.find_spec(package)
        for root in map(Path, spec.submodule_search_locations or [] if spec else []):
            folders += sorted(root.glob(pattern)) if pattern else [root]
    return list(map(str, folders))


def find_program() -> tuple[str, dict[str, str]]:
    """Its path, and the environment to run it in."""
    environment = {"COHORT_PYTHON": sys.executable, **os.environ}
    if not _PREFIX.exists():
        if path := shutil.which("cohort"):
            return path, environment
        raise InstallError(
            "this is Cohort's package for clients and reward servers, and `cohort` is not on the"
            " PATH. To train, install the wheel that `make wheel` builds."
        )
    _check_pins()
    # An empty entry would stand for the working folder.
    folders = [*_library_folders(), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return str(_PREFIX / "bin/cohort"), environment | {"LD_LIBRARY_PATH": ":".join(folders)}


def main() -> None:
    try:
        path, environment = find_program()
    except InstallError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    os.execve(path, ["cohort", *sys.argv[1:]], environment)
