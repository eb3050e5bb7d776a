"""What earlier releases saved goes on, and their processes are refused by name.

format-2 was saved by release 0.2.0 in /srv/cohort, with the model and the rows of format-1. Never
make it again.
"""

import contextlib
import datetime
import json
import shutil
import sqlite3

import pytest
import tomllib
import torch
import yaml
from cohort.v1.job_service_pb2 import Job
from google.protobuf import text_format
from safetensors.torch import load_file
from support.job_service import cohort, finish
from support.paths import ROOT
from support.training import ONE_PROCESS, Run, Service, train

FORMAT_1, FORMAT_2 = ROOT / "tests/e2e/format-1", ROOT / "tests/e2e/format-2"
VERSION = "0.3.0"


@pytest.fixture
def saved(tmp_path):
    folder = shutil.copytree(FORMAT_2, tmp_path / "saved")
    shutil.copytree(FORMAT_1 / "model", folder / "model")
    shutil.copy(FORMAT_1 / "rows.jsonl", folder)
    return folder


def check_third_step(run, method):
    assert [line["step"] for line in run.metrics] == [1, 2, 3]
    ours = load_file(run.folder / "adapter/adapter_model.safetensors")
    theirs = load_file(FORMAT_2 / f"{method}-step-3.safetensors")
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)  # A step moves them by up to 0.02.


@pytest.mark.parametrize("method", ["grpo", "sft"])
def test_a_checkpoint_of_format_2_takes_the_step_that_its_release_took(saved, method):
    log = train(saved / f"{method}.yaml", *ONE_PROCESS, "--set=max_steps=3").log
    assert "resuming from step 2" in log
    check_third_step(Run(saved / method), method)


def test_a_run_whose_grader_was_corrected_is_told_so_once(saved):
    job = json.loads((saved / "grpo.yaml").read_text())
    job |= {"rewards": [{"builtin": "exact_match"}], "allow_changes": ["rewards"]}
    (saved / "grpo.yaml").write_text(json.dumps(job))
    logs = [train(saved / "grpo.yaml", *ONE_PROCESS, f"--set=max_steps={n}").log for n in (3, 4)]
    assert ["answers for exact_match" in log for log in logs] == [True, False]


def move_store(folder):
    """A stored job's paths are absolute."""
    with contextlib.closing(sqlite3.connect(folder / "state/jobs.sqlite")) as store, store:
        for number, blob in store.execute("SELECT number, job FROM jobs").fetchall():
            text = text_format.MessageToString(Job.FromString(blob))
            job = text_format.Parse(text.replace("/srv/cohort", str(folder)), Job())
            values = job.SerializeToString(), job.spec.output_dir, number
            store.execute("UPDATE jobs SET job = ?, output_dir = ? WHERE number = ?", values)


def test_a_job_store_of_format_2_keeps_its_finished_job_and_runs_the_others(saved, tmp_path):
    move_store(saved)
    with Service(saved, "--local-worker", "--allow-python-rewards", workers=0) as service:
        jobs = {job.spec.run_name: job.id for job in service.api.ListJobs().jobs}
        assert "step 2/2  loss  5.5456" in service.client("watch", jobs["finished"])
        service.client("download", jobs["finished"], tmp_path / "got")
        check_third_step(finish(service, jobs["interrupted"]), "grpo")
        check_third_step(finish(service, jobs["queued"]), "sft")
    assert (
        Run(saved / "finished").adapter_bytes
        == (tmp_path / "got/adapter_model.safetensors").read_bytes()
    )


def test_a_run_that_read_other_files_of_its_folder_does_not_go_on_in_silence(saved):
    """Both releases read test.jsonl alone here. It has as many rows as the right file."""
    first = shutil.copytree(FORMAT_1, saved / "first")
    for folder, job in ((saved, "grpo.yaml"), (first, "job.yaml")):
        rows = (folder / "rows.jsonl").read_text()
        (folder / "rows.jsonl").unlink()
        (folder / "rows.jsonl").mkdir()
        (folder / "rows.jsonl/test.jsonl").write_text(rows)
        (folder / "rows.jsonl/training.jsonl").write_text(rows.replace("What", "How much"))
        log = train(folder / job, *ONE_PROCESS, "--set=max_steps=3", code=2).log
        assert "training.jsonl" in log and "allow_changes: [dataset]" in log
        (folder / "rows.jsonl/training.jsonl").unlink()
        (folder / "rows.jsonl/train.jsonl").write_text(rows)
        train(folder / job, *ONE_PROCESS, "--set=max_steps=3")


def test_the_program_the_package_and_the_chart_have_one_version():
    package = tomllib.loads((ROOT / "python/pyproject.toml").read_text())["project"]
    chart = yaml.safe_load((ROOT / "deploy/helm/cohort/Chart.yaml").read_text())
    program = cohort("--version").stdout.split()[1]
    assert {program, package["version"], chart["version"], chart["appVersion"]} == {VERSION}


@pytest.mark.parametrize(
    ("notice", "release"),
    [("127.0.0.1:1 token", "0.2.0 or earlier"), ("rank-0-runs-Cohort-9.1.0 a b c", "9.1.0")],
)
def test_a_rank_names_the_release_of_a_rank_0_that_it_cannot_follow(notice, release):
    store = torch.distributed.TCPStore(
        "127.0.0.1", 0, is_master=True, timeout=datetime.timedelta(seconds=60)
    )
    store.set("cohort/leader", notice)
    flags = ["--device=cpu", "--rank=1", "--world-size=2", f"--master-port={store.port}"]
    refusal = cohort("learner", *flags, code=2).stderr
    assert f"rank 1 runs Cohort {VERSION} and rank 0 runs {release}" in refusal
