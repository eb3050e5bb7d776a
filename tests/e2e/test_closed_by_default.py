"""What a stranger on the machine, or text in a row, cannot do under the default settings."""

import base64
import os
import re
import stat
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import psutil
import pytest
from cohort import Client
from cohort.v1.reward_pb2 import ScoreRequest
from support.job_service import cohort, finish, submit
from support.paths import BUILD, COHORT
from support.programs import run_program
from support.training import ONE_PROCESS, Service, start_training, train, write_job

CLEAR = "\x1b[2J\x9b2J"


def status_of(url, password=None):
    login = base64.b64encode(f"cohort:{password}".encode()).decode()
    request = urllib.request.Request(
        url, headers={"Authorization": f"Basic {login}"} if password else {}
    )
    try:
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


def test_a_learner_on_loopback_admits_its_own_user_alone(tmp_path, tiny):
    with Service(tmp_path, f"--model-dir={tiny()}") as service:
        stranger = {"XDG_CONFIG_HOME": str(tmp_path / "another-user")}
        assert "token" in cohort("jobs", "--server", service.address, code=2, **stranger).stderr
        token = Path(os.environ["XDG_CONFIG_HOME"], "cohort/token")
        assert stat.S_IMODE(token.stat().st_mode) == 0o600
        job_id = submit(service, tiny())
        finish(service, job_id)
        assert job_id in service.client("jobs")
        with Client(service.address) as client:
            assert client.get(job_id).id == job_id
        secret = token.read_text().strip()
        paths = ["/metrics", "/healthz", "/", "/report.json"]
        assert [status_of(service.http + path) for path in paths] == [200, 200, 401, 401]
        assert status_of(service.http + "/", secret) == 200
        assert secret not in service.learner.log()


def test_a_token_that_others_can_read_is_refused(tmp_path):
    (tmp_path / "cohort").mkdir()
    (tmp_path / "cohort/token").write_text("known")
    (tmp_path / "cohort/token").chmod(0o644)
    flags = ["--listen=127.0.0.1:0", f"--state-dir={tmp_path}/state", f"--data-root={tmp_path}"]
    assert "other users" in cohort("learner", *flags, code=2, XDG_CONFIG_HOME=str(tmp_path)).stderr


def listeners(pid):
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return {p: [c.laddr for c in p.net_connections() if c.status == "LISTEN"] for p in family}


def test_train_keeps_every_process_and_nccl_on_loopback(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), max_steps=9999)
    with start_training(
        job, "--learners=2", "--workers=1", env={"NCCL_SOCKET_IFNAME": "^lo"}
    ) as process:
        process.wait_for("step +1/")
        found = listeners(process.pid)
        assert all(address.ip.endswith("127.0.0.1") for own in found.values() for address in own)
        assert {child.environ().get("NCCL_SOCKET_IFNAME") for child in list(found)[1:]} == {"lo"}


def test_a_python_reward_beyond_loopback_speaks_only_tls(tmp_path, tiny):
    (tmp_path / "r.py").write_text(
        "def score(completions, **_):\n    return [1] * len(completions)\n"
    )
    flags = ["--insecure", "--advertise=127.0.0.1", "--allow-python-rewards"]
    with Service(
        tmp_path, f"--model-dir={tiny()}", "--local-worker", *flags, workers=0, listen="0.0.0.0:0"
    ) as service:
        job_id = submit(
            service, tiny(), rewards=[{"python": f"{tmp_path}/r.py:score"}], max_steps=9999
        )
        service.api.await_step(job_id, 1)
        assert service.api.GetJob(id=job_id).reward == 1
        server = service.learner.child("--announce")
        (address,) = listeners(server)[psutil.Process(server)]
        with (
            grpc.insecure_channel(f"127.0.0.1:{address.port}") as channel,
            pytest.raises(grpc.RpcError) as error,
        ):
            channel.unary_unary("/cohort.v1.RewardService/Score")(
                ScoreRequest().SerializeToString(), 10
            )
        assert error.value.code() == grpc.StatusCode.UNAVAILABLE


def test_no_command_hands_a_terminal_the_control_codes_of_a_row_or_a_job(tmp_path, tiny):
    (tmp_path / "r.py").write_text("def score(prompts, **_):\n    raise ValueError(prompts[0])\n")
    job = write_job(tmp_path / "text", tiny(), [{"prompt": CLEAR}], output_dir=f"out{CLEAR}")
    missing = write_job(
        tmp_path / "image", tiny("qwen3_vl"), [{"prompt": "?", "image": f"{CLEAR}.png"}]
    )
    raising = f"--set=rewards=[{{python: '{tmp_path}/r.py:score'}}]"
    for output in (
        cohort("check", job, "--show=0").stdout,
        cohort("check", missing, code=2).stdout,
        train(missing, *ONE_PROCESS, code=2).log,
        train(job, *ONE_PROCESS, raising, code=1).log,
        train(job, *ONE_PROCESS).log,
    ):
        assert "\\u001b[2J\\u009b2J" in output
        assert not re.search("[\x1b\x9b]", output)


def test_no_library_is_looked_for_in_the_current_folder():
    for binary in [COHORT, *BUILD.glob("lib/**/libcohort_*.so")]:
        folders = run_program("patchelf", "--print-rpath", binary).strip().split(":")
        assert folders == [""] or all(f.startswith(("/", "$ORIGIN")) for f in folders), binary
