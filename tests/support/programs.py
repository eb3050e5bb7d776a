"""Other projects' programs, which `tools/setup.sh test` installs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import ROOT

SEARCH_PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), str(ROOT / ".deps/conda/bin"), os.environ["PATH"]]
)


def program(name):
    """Returns the program's path. Without it the test skips, or in CI fails."""
    path = shutil.which(name, path=SEARCH_PATH)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def run_program(name, *arguments, **options):
    """Returns the standard output of a run that must succeed."""
    command = [program(str(name)), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}:\n{result.stdout}{result.stderr}"
    return result.stdout


def libraries_of(binary, prefix):
    """The file of each library that an installed binary loads. A CUDA toolkit on this machine must
    supply none of them, or it would hide that users' machines lack it."""
    listing = run_program("ldd", binary)
    assert "not found" not in listing
    loaded = {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (.*) \(", listing)}
    files = prefix.glob("lib/cohort/wheels/nvidia/*/lib/*")
    in_wheels = {path.name: path.resolve() for path in files}
    assert {name: in_wheels.get(name, path) for name, path in loaded.items()} == loaded
    if "libcudnn.so.9" in loaded:
        assert in_wheels["libnvrtc-builtins.so.13.0"] in loaded.values()
    return loaded


def certificate(folder, name):
    """It is for localhost, and is its own authority."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    run_program(
        *("openssl", "req", "-x509", "-nodes"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost"),
        *("-keyout", key, "-out", cert),
    )
    return f"--tls-cert={cert}", f"--tls-key={key}"
