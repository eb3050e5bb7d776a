"""The linker checks what a folder calls. This checks what it includes, inline code too."""

import re

import pytest
from support.paths import ROOT

CMAKE = ROOT / "CMakeLists.txt"  # A bundle has no source.
FOLDERS = (
    re.search(r"foreach\(folder ([\w ]+)\)", CMAKE.read_text())[1].split() if CMAKE.exists() else []
)


def usable_by(folder):
    text = (ROOT / folder / "CMakeLists.txt").read_text()
    uses = re.search(r"USES ([a-z ]+)", text)
    return {folder}.union(*map(usable_by, uses[1].split() if uses else []))


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_includes_only_those_that_it_uses(folder):
    forbidden = {*FOLDERS, "tests", "bench"} - usable_by(folder)
    for path in (ROOT / folder).rglob("*.*"):
        used = set(re.findall(r'#include "(\w+)/', path.read_text()))
        assert not used & forbidden, path
