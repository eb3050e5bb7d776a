"""Tells hatchling what the wheel needs, and puts the program in it."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from auditwheel.architecture import Architecture
from auditwheel.elfutils import elf_file_filter, elf_find_versioned_symbols
from auditwheel.libc import Libc
from auditwheel.policy import WheelPolicies
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.core import load_toml
from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).resolve().parent.parent


def oldest_platform(folder: Path) -> str:
    """The manylinux tag that has every symbol version that the folder's binaries need."""
    needed: dict[str, set[str]] = {}
    for _, binary in elf_file_filter(path for path in folder.rglob("*") if path.is_file()):
        for library, version in elf_find_versioned_symbols(binary):
            needed.setdefault(library, set()).add(version)
    policies = WheelPolicies(libc=Libc.GLIBC, arch=Architecture.detect())
    return str(policies.versioned_symbols_policy(needed).name)


class Metadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        package = load_toml(str(ROOT / "python/pyproject.toml"))["project"]
        pins = re.findall(r"^\S+==\S+", (ROOT / "requirements/runtime.txt").read_text(), re.M)
        # With the suffix, pip replaces the package that lacks the program, and never the reverse.
        metadata["version"] = package["version"] + "+cu130"
        metadata["dependencies"] = package["dependencies"] + pins


class Program(BuildHookInterface):  # type: ignore[type-arg]
    """Takes the build in COHORT_BUILD, or else makes one for every supported card."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # pip's isolation would hide the packages that the build installs from their own Python.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        if "COHORT_BUILD" not in environment:
            subprocess.run(
                ["make", "all-cards", "BUILD=build"], cwd=ROOT, env=environment, check=True
            )
        self._scratch = tempfile.TemporaryDirectory()
        build = ROOT / environment.get("COHORT_BUILD", "build")
        bundle = [sys.executable, ROOT / "tools/bundle.py", "program", "--build", build]
        subprocess.run([*map(str, bundle), "--output", self._scratch.name], check=True)
        build_data["force_include"][self._scratch.name] = "cohort/_program"
        tag = f"py3-none-{oldest_platform(Path(self._scratch.name))}"
        build_data |= {"pure_python": False, "tag": tag}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
