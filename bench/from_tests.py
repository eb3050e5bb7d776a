"""The tests' tiny models and services, for benchmarks that time what is not arithmetic."""

import importlib
import sys
from typing import Any

from run_job import ROOT


def support(name: str) -> Any:
    """A module of tests/support. They need requirements/test.txt."""
    sys.path[:0] = {str(ROOT / "tests"), str(ROOT / "python/src")} - set(sys.path)
    return importlib.import_module(f"support.{name}")
