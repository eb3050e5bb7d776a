"""The linker checks only the libraries that a folder lists, so this checks what it may list."""

import re

import pytest
from support.paths import ROOT

MAY_USE = {
    "runtime": set(),
    "kernels": {"runtime"},
    "model": {"runtime", "kernels"},
    "data": {"runtime", "model"},
    "job": {"runtime", "kernels", "model"},
    "rollout": {"runtime", "kernels", "model", "data", "job"},
    "learner": {"runtime", "kernels", "model", "data", "job"},
}


@pytest.mark.parametrize("folder", MAY_USE)
def test_a_folder_includes_only_those_below_it(folder):
    sources = [path for path in (ROOT / folder).rglob("*.*") if path.suffix != ".txt"]
    if not sources:
        pytest.skip("a bundle has no source")
    forbidden = {*MAY_USE, "services", "tests", "bench"} - MAY_USE[folder] - {folder}
    for path in sources:
        used = set(re.findall(r'#include "(\w+)/', path.read_text()))
        assert not used & forbidden, path
