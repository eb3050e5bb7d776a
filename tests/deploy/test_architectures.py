"""Which GPU architectures `make build` compiles for."""

import os
import re
import subprocess

import pytest
from support.paths import ROOT


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([], "80-real;90"),
        (["6.1", "8.9", "8.6", "8.6"], "86;89"),
        (["7.5"], "80-real;90"),
        (["12.0"], "120"),
    ],
)
def test_the_build_follows_the_cards_that_can_be_used(tmp_path, cards, expected):
    if not (ROOT / "Makefile").exists():
        pytest.skip("a bundle has no source")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo {c}\n" for c in cards))
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    commands = subprocess.check_output(["make", "-nC", ROOT, "build"], env=environment, text=True)
    assert re.search(r"CUDA_ARCHITECTURES='(.*?)'", commands)[1] == expected
