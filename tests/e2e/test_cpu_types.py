"""What `dtype: auto` means on a CPU, with all the instructions that this one has."""

import json

import pytest
from support.training import ONE_PROCESS, train, write_job


def stored_type(run, step):
    return json.loads((run.checkpoint(step) / "state.json").read_text())["job"]["dtype"]


def test_auto_is_bfloat16_where_the_cpu_has_it(tmp_path, tiny, native_bfloat16):
    run = train(write_job(tmp_path, tiny(), temperature=0.2))
    assert stored_type(run, 2) == ("bfloat16" if native_bfloat16 else "float32")
    assert all(1 <= step["logprob_gap_exp"] < 1.05 for step in run.metrics)
    assert all(step["grad_norm"] > 0 for step in run.metrics)


@pytest.mark.parametrize("first", ["float32", "bfloat16"])
def test_a_stored_run_keeps_its_type_on_another_cpu(tmp_path, tiny, native_bfloat16, first):
    train(write_job(tmp_path, tiny(), dtype=first, max_steps=1), *ONE_PROCESS)
    other = {"ONEDNN_MAX_CPU_ISA": "AVX2"} if first == "bfloat16" else {}
    run = train(write_job(tmp_path, tiny()), *ONE_PROCESS, env=other)
    assert stored_type(run, 2) == first


def test_sides_that_run_at_once_share_the_cpus(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), max_staleness=1, max_steps=3)
    run = train(job, "--threads=0", "--workers=2", "--learners=2")
    assert [step["step"] for step in run.metrics] == [1, 2, 3]
    assert run.metrics[0]["logprob_gap"] < 1e-4
