"""Where the tests find the build and the outside test files."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("COHORT_BUILD", ROOT / "build"))
SHARED = Path(os.environ.get("COHORT_SHARED", ROOT.parent / "shared"))
COHORT = BUILD / "cohort"


def shared(relative):
    """Returns an outside test file, and skips the test if it is not there."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"{path} is not here")
    return path
