"""The command line's clients of the job API."""

import json
import random
import signal

import yaml
from cohort.v1.job_service_pb2 import Job
from support.job_service import cohort
from support.reward_servers import closed_port
from support.training import Process


def test_submit_watch_list_and_download(service, tmp_path):
    submit = ["submit", service.job_file(), "--set", "output_dir=out", "--request-id", "once"]
    (job_id,) = service.run(*submit).stdout.splitlines()
    assert json.loads(service.run(*submit, "--json").stdout)["id"] == job_id
    lines = service.run("watch", job_id).stdout.splitlines()
    assert lines[-2:] == ["step 3/3  reward  0.750", f"{job_id}: succeeded"]
    row = service.run("jobs").stdout.splitlines()[1].split()
    assert row[:5] == [job_id, "succeeded", "0", "3/3", "0.750"]

    files = {"adapter_config.json": b"{}", "empty": b"", "big": random.randbytes(2_500_000)}
    for name, data in files.items():
        (service.root / "out/adapter" / name).write_bytes(data)
    target = tmp_path / "adapter"
    reply = json.loads(service.run("download", job_id, target, "--json").stdout)
    assert reply == {"files": sorted(files)}
    service.run("download", job_id, target)
    (target / "empty").write_text("mine")
    assert "--force" in service.run("download", job_id, target, code=2).stderr
    assert (target / "empty").read_text() == "mine"
    service.run("download", job_id, target, "--force")
    assert {path.name: path.read_bytes() for path in target.iterdir()} == files


def test_watch_exits_with_the_jobs_code(service):
    wrong = service.submit("refuse")
    assert "row 3 is wrong" in service.run("watch", wrong, code=2).stderr
    assert "error: row 3 is wrong" in service.run("jobs", wrong).stdout
    assert "server is down" in service.run("watch", service.submit("fault"), code=1).stderr
    assert "no job" in service.run("watch", "job-0", code=2).stderr


def test_pause_resume_and_cancel(service):
    job_id = service.submit("hold")
    assert service.run("pause", job_id).stdout == f"{job_id}: pausing\n"
    service.api.await_state(job_id, Job.PAUSED)
    assert json.loads(service.run("resume", job_id, "--json").stdout)["state"] == "QUEUED"
    service.run("cancel", job_id)
    updates = service.run("watch", job_id, "--json", code=1).stdout.splitlines()
    assert json.loads(updates[-1])["job"]["state"] == "CANCELLED"


def test_jobs_reads_every_page(start_service):
    service = start_service("--max-concurrent-jobs=1")
    ids = [service.submit("hold")] + [service.submit() for _ in range(203)]
    listed = json.loads(service.run("jobs", "--json").stdout)["jobs"]
    assert [job["id"] for job in listed] == ids[::-1]
    assert len(service.run("jobs", "--state", "queued", "--limit", 2).stdout.splitlines()) == 3


def test_validate_shows_the_settings_and_queues_nothing(service):
    job = yaml.safe_load(service.run("validate", service.job_file()).stdout)
    assert (job["model"], job["loss_type"]) == (str(service.root / "tiny"), "dapo")
    python = service.job_file(rewards=[{"python": "rewards.py:f"}])
    assert "--allow-python-rewards" in service.run("validate", python, code=2).stderr
    assert not service.api.ListJobs().jobs


def test_watch_outlasts_a_restart(service, tmp_path):
    job_id = service.submit("hold")
    with Process(tmp_path / "watch.log", "watch", job_id, "--server", service.address) as watch:
        watch.wait_for("step 1/3")
        service.process.popen.terminate()
        service.process.wait()
        watch.wait_for("lost the learner")
        service.release()
        service.start()
        watch.wait()
    steps = [line[:8] for line in watch.log().splitlines() if line.startswith("step")]
    assert steps == ["step 1/3", "step 2/3", "step 3/3"]


def test_a_learner_that_is_away_or_frozen_is_named(service):
    with closed_port() as address:
        away = cohort("submit", service.job_file(), "--server", address, "--timeout", 0.2, code=1)
    assert address in away.stderr and "--request-id" in away.stderr and not away.stdout
    service.process.popen.send_signal(signal.SIGSTOP)
    assert service.address in service.run("watch", "job-0", "--timeout", 0.2, code=1).stderr


def test_a_token_is_required_and_never_logged(start_service):
    token = "a-long-enough-secret-token"
    service = start_service(COHORT_TOKEN=token)
    assert "needs a token" in service.run("jobs", code=2).stderr
    assert "not accept" in service.run("jobs", code=2, COHORT_TOKEN=token + "x").stderr
    service.run("submit", service.job_file(), COHORT_TOKEN=token)
    assert token not in service.process.log()


def test_init_writes_a_job_whose_commented_lines_work_too(start_service, tmp_path):
    service = start_service("--allow-python-rewards", "--allow-reward", "127.0.0.1:7100")
    path = tmp_path / "new/job.yaml"
    cohort("init", path)
    service.run("validate", path)
    (service.root / "test.jsonl").touch()
    edited = path.read_text().replace("\n# ", "\n").replace("  # ", "  ")
    path.write_text(edited)
    assert len(json.loads(service.run("validate", path, "--json").stdout)["rewards"]) == 3
    assert "exists" in cohort("init", path, code=2).stderr
    assert path.read_text() == edited
