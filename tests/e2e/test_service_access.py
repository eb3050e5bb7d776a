"""Clients and workers of a service with TLS."""

import pytest
from support.programs import certificate
from support.reward_servers import NO_BACKUP_POLL
from support.training import Process, Service, write_job


@pytest.mark.parametrize("proof", ["token", "certificate"])
def test_only_those_who_prove_themselves_get_in(tmp_path, tiny, proof):
    if proof == "token":
        (tmp_path / "token").write_text("the-secret-token\n")
        demand = credentials = [f"--token-file={tmp_path}/token"]
    else:
        credentials = certificate(tmp_path, "team")
        demand = [f"--tls-client-ca={tmp_path}/team.pem"]
    flags = (*certificate(tmp_path, "learner"), *demand, f"--model-dir={tiny()}")
    trust = (f"--tls-ca={tmp_path}/learner.pem", "--tls-server-name=localhost")
    with Service(tmp_path, *flags, workers=0) as service:
        stranger = service.add_worker(*trust)
        worker = service.add_worker(*trust, *credentials)
        job_id = service.client("submit", write_job(tmp_path, tiny()), *trust, *credentials).strip()
        service.client("watch", job_id, *trust, *credentials)
        patience, code = (60, 2) if proof == "token" else (1, 1)
        service.client("jobs", f"--timeout={patience}", *trust, code=code)
        service.client("jobs", "--timeout=1", code=1)
        if proof == "token":
            assert "needs a token" in stranger.wait(2)
        else:
            stranger.wait_for("waiting for the learner")
        assert "connected to" not in stranger.log()
        written = [path.read_bytes() for path in tmp_path.glob("out/**/*") if path.is_file()]
        logs = (service.learner.log() + worker.log()).encode()
        assert written and not any(b"the-secret-token" in data for data in [logs, *written])


def test_workers_and_clients_find_a_learner_that_comes_back(tmp_path, tiny, monkeypatch):
    for name, value in NO_BACKUP_POLL.items():
        monkeypatch.setenv(name, value)
    flags = (*certificate(tmp_path, "learner"), f"--model-dir={tiny()}")
    trust = (f"--tls-ca={tmp_path}/learner.pem", "--tls-server-name=localhost")
    with Service(tmp_path, *flags, workers=0) as service:
        job = write_job(tmp_path, tiny(), max_steps=100_000)
        job_id = service.client("submit", job, *trust).strip()
        watching = ("watch", job_id, f"--server={service.address}", *trust)
        with Process(tmp_path / "watch.log", *watching) as watch:
            watch.wait_for("running")
            service.learner.popen.kill()
            watch.wait_for("lost the learner")
            worker = service.add_worker(*trust)
            worker.wait_for("waiting for the learner")
            service.start_learner()
            service.client("cancel", job_id, *trust)
            watch.wait_for("cancelled", seconds=10)
            worker.wait_for("connected to", seconds=10)


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_a_port_beyond_loopback_needs_tls_and_proof(tmp_path, flag):
    flags = {"--listen": "127.0.0.1:0", flag: "192.0.2.1:0"}  # No machine has this address.
    folders = (f"--state-dir={tmp_path}/state", f"--data-root={tmp_path}")
    arguments = ("learner", "--device=cpu", *folders, *map("=".join, flags.items()))
    with Process(tmp_path / "learner.log", *arguments) as learner:
        assert "--insecure" in learner.wait(2)
