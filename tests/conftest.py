import functools
import os
import re
import tempfile
from pathlib import Path

import pytest
import torch

# Tests run several processes at once, and threads that spin for a core slow them all.
os.environ.setdefault("COHORT_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
# `dtype: auto` is then float32 on every CPU, which results are compared in. See native_bfloat16.
# oneDNN reads this once, so the references in this process keep all instructions.
torch.ops.mkldnn._is_mkldnn_bf16_supported()
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report its use to the hub.
# These belong to a service that the developer may have running.
for name in ("COHORT_SERVER", "COHORT_TOKEN", "COHORT_TLS_CA"):
    os.environ.pop(name, None)
# So does the token in their config folder. This one is removed at exit.
CONFIG = tempfile.TemporaryDirectory(prefix="cohort-config-")
os.environ["XDG_CONFIG_HOME"] = os.environ["COHORT_CACHE_DIR"] = CONFIG.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker("slow")


@pytest.fixture
def native_bfloat16(monkeypatch):
    """Gives Cohort all of this CPU's instructions. True if some are for bfloat16."""
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA")
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is the folder of a tiny checkpoint, which tests share and must not change.

    One token in ten ends its completions, so that their lengths are uneven.
    """
    from support.tiny_models import tiny_model

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        return tiny_model(family, folder, eos_token_id=list(range(200, 232)))

    return lambda family="qwen3": make(family)


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    """As `tiny`, but with only the end tokens of the family's published models."""
    from support.tiny_models import tiny_model

    make = functools.cache(lambda family: tiny_model(family, tmp_path_factory.mktemp(family)))
    return lambda family="qwen3": make(family)


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """caller(family) is a tiny checkpoint whose turns often call look(x=1) or look(x=2)."""
    from support.episodes import calling_model

    make = functools.cache(lambda family: calling_model(family, tmp_path_factory.mktemp(family)))
    return lambda family="qwen3": make(family)
