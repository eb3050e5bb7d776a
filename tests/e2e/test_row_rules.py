"""A run from before release 0.3.0 does not go on with other tokens unless its job allows that."""

import contextlib
import json
import shutil
import sqlite3

import pytest
import xxhash
from cohort.v1.job_service_pb2 import Job
from support.answers import chat
from support.episodes import published_template
from support.paths import ROOT
from support.training import ONE_PROCESS, Service, train, write_rows, write_sft_job

CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CALL_AS_TEXT = CALL | {"function": {"name": "f", "arguments": '{"a": 1}'}}
DEVELOPER = {"role": "developer", "content": "Be brief."}
THINKS = {"messages": chat("a?", "<think>\nso\n</think>\n\n7")}


def answered(**fields):
    return {
        "messages": [*chat("a?"), {"role": "assistant", "content": "7", **fields}, *chat("b?", "8")]
    }


def begun_by_release_2(folder, model, rows, template):
    """Its checkpoint records no rules, and holds the default of assistant_only_loss."""
    job = write_sft_job(
        folder, model, rows, max_steps=1, chat_template=published_template(template)
    )
    checkpoint = train(job, *ONE_PROCESS).checkpoint(1)
    written = (checkpoint / "state.json").read_bytes()
    state = json.loads(written)
    del state["inputs"]["row_rules"]
    state["job"]["assistant_only_loss"] = True
    (checkpoint / "state.json").write_text(json.dumps(state))
    sums = map(xxhash.xxh3_64_hexdigest, [written, json.dumps(state).encode()])
    (checkpoint / "checksums.txt").write_text(
        (checkpoint / "checksums.txt").read_text().replace(*sums)
    )
    return job


@pytest.mark.parametrize(
    ("template", "rows"),
    [
        ("qwen2_5", [answered(), answered(weight=0), answered(tool_calls=[CALL]), THINKS]),
        ("qwen3", [THINKS, {"prompt": "2 + 2 =", "completion": " 4"}, {"text": "A form."}]),
    ],
)
def test_a_run_on_ordinary_rows_goes_on(tmp_path, tiny_chat, template, rows):
    job = begun_by_release_2(tmp_path, tiny_chat(), rows, template)
    # As in the job.yaml that the release left in the output folder.
    run = train(job, *ONE_PROCESS, "--set=max_steps=2", "--set=assistant_only_loss=true")
    assert [line["step"] for line in run.metrics] == [1, 2]
    assert "change" not in run.log


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("qwen2_5", answered(tool_calls=[CALL_AS_TEXT]), "the calls, reasoning or masks"),
        ("qwen2_5", answered(train=False), "the calls, reasoning or masks"),
        ("qwen2_5", {"system": "Be brief.", "prompt": "a?", "completion": "7"}, "its 'system'"),
        ("qwen2_5", {"messages": [DEVELOPER, *chat("a?", "7")]}, "its roles or calls"),
        ("qwen3_5_think", answered(), "its answers"),
    ],
)
def test_a_run_whose_tokens_would_change_needs_leave(tmp_path, tiny_chat, template, row, cause):
    job = begun_by_release_2(tmp_path, tiny_chat(), [THINKS, row], template)
    train(job, *ONE_PROCESS)  # With no step left, nothing can change.
    log = train(job, *ONE_PROCESS, "--set=max_steps=2", code=2).log
    assert f"rows.jsonl row 1 (line 2) in another way: {cause}" in log
    assert "allow_changes: [dataset]" in log
    assert (
        cause in train(job, *ONE_PROCESS, "--set=max_steps=2", "--set=allow_changes=[dataset]").log
    )
    assert len(train(job, *ONE_PROCESS, "--set=max_steps=3").metrics) == 3


def test_a_sampling_run_of_the_first_release_is_checked_too(tmp_path):
    folder = shutil.copytree(ROOT / "tests/e2e/format-1", tmp_path / "run")
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    write_rows(folder / "rows.jsonl", [rows[0] | {"system": "Be brief."}, *rows[1:]])
    log = train(folder / "job.yaml", *ONE_PROCESS, "--set=max_steps=3", code=2).log
    assert "in another way: its 'system'" in log


def test_a_stored_job_on_text_rows_goes_on_with_the_default_that_it_was_given(tmp_path, tiny_chat):
    with Service(tmp_path, f"--model-dir={tiny_chat()}", workers=0) as service:
        job = write_sft_job(
            tmp_path, tiny_chat(), [{"text": "A form."}], assistant_only_loss=True, output_dir=None
        )
        job_id = service.client("submit", job).strip()
        assert "assistant_only_loss is true" in str(service.api.await_state(job_id, Job.FAILED))
        service.learner.popen.terminate()
        service.learner.wait()
        with contextlib.closing(sqlite3.connect(tmp_path / "state/jobs.sqlite")) as store:
            store.execute("PRAGMA user_version = 2")
        service.start_learner()
        service.api.ResumeJob(id=job_id)
        service.api.await_state(job_id, Job.SUCCEEDED)
