"""The checks of tests/gpu can fail: each fault of tests/sim_gpu/planted makes one do so."""

import pytest
from support.gpu_parity import check_step
from support.paths import BUILD
from support.sim_gpu import LIBRARIES, SimGpus


def planted(folder, fault, count=1):
    preloaded = f"{LIBRARIES / 'libplanted_faults.so'}:{LIBRARIES / 'libcuda.so.1'}"
    cards = ["86:23.6"] * count
    return SimGpus(folder / "gpus", *cards, LD_PRELOAD=preloaded, PLANTED_FAULT=fault)


@pytest.mark.parametrize(
    ("fault", "dtype", "count", "sign"),
    [
        ("leading dimension", "bfloat16", 1, "log-probs differ|not finite"),
        ("graph pointer", "float32", 1, "log-probs differ|not finite"),
        ("all-reduce", "float32", 2, "has come to differ from that of rank 0"),
    ],
)
def test_a_step_no_longer_matches(tmp_path, tiny, fault, dtype, count, sign):
    cards = planted(tmp_path, fault, count)
    with pytest.raises(AssertionError, match=sign):
        check_step(cards, tmp_path, tiny(), dtype, *cards.place(count))


def test_without_a_stream_wait_an_images_features_are_read_too_early(tmp_path):
    cards, program = planted(tmp_path, "stream wait"), BUILD / "test/rollout_test"
    ran = cards.run("--gtest_filter=ImageEncoder.*", program=program, code=1)
    assert ".equal(expected)" in ran.stdout
