"""Sweeps, quotas, limits, deleting, retention and backups, over jobs that follow a script."""

import json
import shutil
import sqlite3
import threading

import cohort
import grpc
import pytest
from cohort.v1.job_service_pb2 import Job
from support.job_api import Api
from support.job_service import ScriptedService
from support.reward_servers import wait_until


def test_a_sweep_queues_its_grid_once_and_is_compared(service):
    job = service.job_file(output_dir="grid")
    axes = ("--sweep=max_steps=2,4", "--sweep", "lora.target_modules=[q_proj,v_proj],[o_proj]")
    submitted = service.run("submit", job, *axes, "--request-id=x")
    ids = submitted.stdout.split()
    assert service.run("submit", job, *axes, "--request-id=x").stdout.split() == ids
    jobs = [service.api.await_state(job_id, Job.SUCCEEDED) for job_id in ids]
    grid = [(job.spec.max_steps, len(job.spec.lora.target_modules)) for job in jobs]
    assert grid == [(2, 2), (2, 1), (4, 2), (4, 1)]
    assert len({job.spec.output_dir for job in jobs}) == 4
    assert f"cohort jobs --sweep {jobs[0].sweep}" in submitted.stderr
    service.submit()
    rows = service.run("jobs", "--sweep", jobs[0].sweep).stdout.splitlines()[1:]
    assert [row.split()[5] for row in rows] == ["▁▃▆█", "▁▃▆█", "▁▃", "▁▃"]


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("seed", "KEY=VALUE"),
        ("seed=1,,2", "empty or repeated"),
        ("seed=1,1", "empty or repeated"),
        ("seed=1,x", "seed"),
        ("sede=1,2", "seed"),
        ("output_dir=a,b", "cannot be swept"),
        ("dataset.path=train.jsonl,missing.jsonl", "does not exist"),
        ("seed=" + ",".join(map(str, range(257))), "at most 256"),
    ],
    ids=lambda text: text[:20],
)
def test_a_sweep_with_a_wrong_value_queues_nothing(service, axis, message):
    assert message in service.run("submit", service.job_file(), "--sweep", axis, code=2).stderr
    assert not service.api.ListJobs().jobs


def test_a_sweep_with_a_folder_that_is_taken_queues_nothing(service):
    service.submit("hold", output_dir="grid/seed=2")
    refused = service.run("submit", service.job_file(output_dir="grid"), "--sweep=seed=1,2", code=2)
    assert "has the output folder" in refused.stderr
    assert len(service.api.ListJobs().jobs) == 1


def test_the_clients_wait_for_the_request_limit(start_service):
    service = start_service("--max-requests-per-second=4")
    ids = service.run("submit", service.job_file(), "--sweep=seed=1,2,3,4,5,6").stdout.split()
    with cohort.Client(service.address) as client:
        assert [client.get(job_id).spec["seed"] for job_id in ids] == [1, 2, 3, 4, 5, 6]


def test_a_job_waits_for_a_paused_one_whose_result_it_reads(service):
    def reading(name):
        return service.submit(lora={"init_from": f"latest/{name}"})

    (service.root / "latest").symlink_to("first")
    first = service.submit("hold", output_dir="first")
    service.api.PauseJob(id=first)
    service.api.await_state(first, Job.PAUSED)
    (service.root / "first/checkpoints/step-1").mkdir(parents=True)
    waiting = reading("adapter")
    service.api.await_state(reading("checkpoints/step-1"), Job.SUCCEEDED)
    assert service.api.GetJob(id=waiting).state == Job.QUEUED
    service.release()
    service.api.ResumeJob(id=first)
    service.api.await_state(waiting, Job.SUCCEEDED)


def test_a_users_quota_holds_their_jobs_back_and_no_one_elses(tmp_path, start_service):
    token = "0123456789abcdef"
    (tmp_path / "users").write_text(f"users: [{{name: team, token: {token}, max_queued_jobs: 2}}]")
    service = start_service(f"--users={tmp_path}/users", "--max-running-jobs-per-user=1")
    team = Api(service.address, token=token)
    first = team.SubmitJob(spec=service.spec("hold")).id
    team.await_step(first, 1)
    waiting = [team.SubmitJob(spec=service.spec()).id for _ in range(2)]
    with pytest.raises(grpc.RpcError, match="team has 2 jobs queued"):
        team.SubmitJob(spec=service.spec())
    start = {"init_from": team.GetJob(id=waiting[0]).spec.output_dir + "/adapter"}
    reader = service.submit(lora=start)
    service.api.await_state(service.submit(output_dir="other"), Job.SUCCEEDED)
    assert [service.api.GetJob(id=job).state for job in [*waiting, reader]] == [Job.QUEUED] * 3
    service.release()
    team.await_state(waiting[1], Job.SUCCEEDED)


def test_a_users_watches_do_not_shut_others_out(tmp_path, start_service):
    token = "0123456789abcdef"
    (tmp_path / "users").write_text(f"users: [{{name: team, token: {token}}}]")
    service = start_service(f"--users={tmp_path}/users", "--max-streams=1")
    team = Api(service.address, token=token)
    job_id = team.SubmitJob(spec=service.spec("hold")).id
    watch = team.WatchJob(id=job_id)
    next(watch)
    with pytest.raises(grpc.RpcError, match="team has over 1 watches"):
        next(team.WatchJob(id=job_id))
    assert next(service.api.WatchJob(id=job_id)).job.id == job_id


def test_a_job_past_its_time_stops_and_goes_on_only_with_more(start_service):
    service = start_service(f"--max-job-hours={0.5 / 3600}")
    job_id = service.submit("hold")
    job = service.api.await_state(job_id, Job.FAILED)
    assert "hours" in job.error and job.usage.run_seconds >= 0.5
    service.api.ResumeJob(id=job_id)
    assert service.api.await_state(job_id, Job.FAILED).attempts == 2


def test_a_job_whose_output_is_too_large_stops(start_service):
    service = start_service(f"--max-job-gib={2**-10}")
    (service.root / "big").mkdir()
    (service.root / "big/file").write_bytes(bytes(2 << 20))
    job_id = service.submit("hold", output_dir="big")
    assert "output takes 2.0 MiB" in service.api.await_state(job_id, Job.FAILED).error


def test_delete_takes_only_what_it_is_asked_to_and_keeps_the_totals(service):
    held = service.submit("hold", output_dir="held")
    assert "Cancel it first" in service.run("delete", held, code=2).stderr
    first, second = (
        service.api.await_state(service.submit(output_dir="out"), Job.SUCCEEDED).id for _ in "12"
    )
    out = service.root / "out"
    listed = {"entries": ["adapter", "step", "../held"], "job_checksums": [], "remedies": []}
    (out / ".cohort.json").write_text(json.dumps(listed))
    (out / "notes.txt").touch()
    assert "same output folder" in service.run("delete", second, "--output", code=2).stderr
    service.run("delete", first)
    assert (out / "adapter").exists()
    with cohort.Client(service.address) as client:
        before = client.usage()
        client.delete(second, output=True)
        assert client.usage() == before and before["admin"]["run_seconds"] > 0
        assert [job.id for job in client.jobs()] == [held]
    assert [path.name for path in out.iterdir()] == ["notes.txt"]
    assert (service.root / "held").exists()
    service.run("delete", first, code=2)
    assert service.run("usage").stdout.splitlines()[1].startswith("admin ")


@pytest.mark.parametrize("left", ["checkpoints/step-9/checksums.txt", "adapter/cohort.json"])
def test_a_job_cannot_delete_a_run_that_it_did_not_train(service, left):
    job = service.api.await_state(service.submit(output_dir="out"), Job.SUCCEEDED)
    file = service.root / "out" / left
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"last_step": 9}))
    assert "a run of 9 steps" in service.run("delete", job.id, "--output", code=2).stderr
    assert file.exists()
    service.run("delete", job.id)


def test_only_a_finished_jobs_events_expire(start_service):
    service = start_service(f"--keep-events-days={1 / 86400}")
    held, done = service.submit("hold"), service.submit()

    def events():
        return [u for u in service.api.WatchJob(id=done) if u.HasField("event")]

    wait_until(lambda: len(events()) == 1)
    assert "expired" in events()[0].event.phase and events()[0].sequence == 3
    assert service.api.GetJob(id=done).reward == 0.75
    assert (
        next(u for u in service.api.WatchJob(id=held) if u.HasField("event")).event.step.step == 1
    )


def test_a_backup_of_a_busy_service_serves_as_a_state_folder(start_service, tmp_path):
    service = start_service("--max-requests-per-second=100000")
    padded = {"run_name": "x", "stop_strings": ["y" * 50_000]}  # For a copy of several parts.
    before = [service.submit(**padded) for _ in range(30)]
    done = threading.Event()

    def keep_busy():
        while not done.wait(0.005):
            service.submit()

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        service.run("backup", tmp_path / "copy")
    finally:
        done.set()
        busy.join()
    service.submit()  # The same copy again would replace nothing.
    assert "--force" in service.run("backup", tmp_path / "copy", code=2).stderr
    assert not list((tmp_path / "state").glob("*copy*"))
    for file in [*tmp_path.glob("state/jobs.sqlite*"), tmp_path / "copy/jobs.sqlite"]:
        assert file.stat().st_mode & 0o077 == 0
    shutil.copytree(tmp_path / "copy", tmp_path / "restored/state")
    with sqlite3.connect(tmp_path / "copy/jobs.sqlite") as copy:
        assert copy.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    restored = ScriptedService(tmp_path / "restored")
    try:
        for job_id in before:
            assert restored.api.GetJob(id=job_id).spec == service.api.GetJob(id=job_id).spec
    finally:
        restored.close()
