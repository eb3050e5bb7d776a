"""Who gets to see a job's rows, the operator's hub token, and the ranks' meeting."""

import datetime
import json
import re
import socket

import grpc
import pytest
import torch
from cohort.v1.job_service_pb2 import Job
from cohort.v1.reward_pb2 import ScoreRequest
from cohort.v1.reward_pb2_grpc import RewardServiceStub
from support.job_service import cohort, finish, submit
from support.mock_hub import MockHub
from support.reward_servers import GrpcServer, ServerProcess, closed_port, wait_until
from support.training import ONE_PROCESS, Process, Service, train, write_job

ROWS = [{"prompt": "The password is swordfish."}]
CODE = """
def raises(prompts, **_):
    raise ValueError(prompts[0])

def prints(prompts, **_):
    print("seen:", prompts[0] * 2000)
    return [1] * len(prompts)
"""


class Quoting(GrpcServer):
    def _score(self, request, context):
        if request.completions:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, request.prompt)
        return super()._score(request, context)


@pytest.fixture(scope="module")
def quoting():
    with Quoting(lambda texts: []) as server:
        yield server


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny, quoting):
    flags = ["--allow-python-rewards", f"--allow-reward={quoting.address}", "--local-worker"]
    root = tmp_path_factory.mktemp("root")
    (root / "r.py").write_text(CODE)
    with Service(root, f"--model-dir={tiny()}", *flags, workers=0) as running:
        yield running


@pytest.mark.parametrize("way", ["raises", "prints", "server"])
def test_what_a_reward_says_of_a_row_goes_to_the_jobs_owner_alone(service, tiny, quoting, way):
    reward = {"grpc": quoting.address} if way == "server" else {"python": f"r.py:{way}"}
    job_id = submit(service, tiny(), ROWS, rewards=[reward], log_completions=False)
    watched = cohort("watch", job_id, "--server", service.address, code=int(way != "prints"))
    assert "swordfish" in watched.stderr
    assert len(watched.stderr) < 100_000
    assert ("Traceback" in watched.stderr) == (way == "raises")
    assert f"{job_id}: {'succeeded' if way == 'prints' else 'failed'}" in service.learner.log()
    assert "swordfish" not in service.learner.log() + service.metrics()


@pytest.mark.parametrize("flags", [[], ["--log-exceptions"]])
def test_a_reward_server_logs_an_exceptions_message_only_if_asked(tmp_path, flags):
    (tmp_path / "r.py").write_text(CODE)
    arguments = ["-m", "cohort.reward_server", f"{tmp_path}/r.py:raises", "--listen=127.0.0.1:0"]
    with (
        ServerProcess(tmp_path, *arguments, *flags) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        request = ScoreRequest(prompt="swordfish", columns_json="{}", completions=[{"text": "a"}])
        RewardServiceStub(channel).Score(request, timeout=60)
        assert 'r.py", line 3' in server.log()
        assert ("swordfish" in server.log()) == bool(flags)


def test_a_users_text_forges_no_row_of_a_table_and_no_line_of_a_log(service, tiny):
    forged = "a\njob-000000000000  succeeded\u2028\t\r\nb"
    job_id = submit(service, tiny(), run_name=forged, output_dir=forged, chat_template=forged)
    finish(service, job_id, Job.FAILED)
    listing, one = service.client("jobs"), service.client("jobs", job_id)
    assert len(listing.splitlines()) == 1 + len(service.api.ListJobs().jobs)
    watched = cohort("watch", job_id, "--server", service.address, code=2).stderr
    for text in (listing, one, watched, service.learner.log()):
        assert "job-000000000000" in text
        assert not re.search("^job-000000000000", text, re.MULTILINE)
    assert json.loads(service.client("jobs", job_id, "--json"))["spec"]["run_name"] == forged


@pytest.mark.parametrize("kind", ["private dataset", "gated dataset", "private model"])
def test_a_job_reads_with_the_operators_hub_token_only_if_allowed(
    tmp_path, monkeypatch, tiny, kind
):
    is_model = kind == "private model"
    hub = MockHub("org/own" if is_model else "datasets/org/own")
    files = {path.name: path.read_bytes() for path in tiny().iterdir()}
    hub.publish(files if is_model else {"train.jsonl": json.dumps(ROWS[0]).encode()})
    hub.token, hub.private = "the-operators", kind.startswith("private")
    hub.use(monkeypatch, tmp_path / "home")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    settings = {"model": "org/own"} if is_model else {"dataset": {"path": ["org/own"]}}
    settings = {"model": tiny(), "max_steps": 1} | settings
    flags = [f"--model-dir={tiny()}", "--local-worker"]
    with Service(tmp_path, *flags, "--allow-private-hub", workers=0) as service:
        finish(service, submit(service, **settings))
    with Service(tmp_path, *flags, workers=0) as service:
        # Not even from the cache, which now holds it.
        refused = service.api.await_state(submit(service, **settings), Job.FAILED)
        assert "--allow-private-hub" in refused.error
        hub.token, hub.private = None, False
        finish(service, submit(service, **settings))
        hub.outage = 1000
        finish(service, submit(service, **settings))
    hub.close()


def test_only_a_rank_with_the_token_joins_and_then_the_master_port_closes(tmp_path):
    def rank(number, token):
        flags = ["--device=cpu", "--listen=127.0.0.1:0", "--world-size=2", f"--master-port={port}"]
        flags += [f"--rank={number}", f"--state-dir={tmp_path}/state", f"--data-root={tmp_path}"]
        return Process(tmp_path / f"{number}.log", "learner", *flags, env={"COHORT_TOKEN": token})

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) != 0

    with closed_port() as master:
        port = int(master.split(":")[1])
        with rank(0, "ours") as leader:
            leader.wait_for("listening on")
            store = torch.distributed.TCPStore("127.0.0.1", port, timeout=datetime.timedelta(0, 60))
            assert store.num_keys() == 1
            notice = store.get("cohort/leader").decode().split()
            del store
            with grpc.insecure_channel(notice[1]) as channel:
                call = channel.unary_unary("/cohort.v1.MeetingService/Call")
                for word in notice:
                    with pytest.raises(grpc.RpcError) as error:
                        call(b"", 60, metadata=[("authorization", f"Bearer {word}")])
                    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
            with rank(1, "theirs") as other:
                assert "another token than rank 0" in other.wait(2)
            with rank(1, "ours") as follower:
                follower.wait_for("following rank 0")
                wait_until(is_closed)
                assert leader.popen.poll() is None


def test_files_that_hold_rows_are_closed_to_other_accounts(tmp_path, tiny):
    job = write_job(tmp_path, tiny(), ROWS, max_steps=1, eval={"path": "rows.jsonl"})
    folder = train(job, *ONE_PROCESS).folder
    for name in ("completions.jsonl", "eval_completions.jsonl", "report.html"):
        assert (folder / name).stat().st_mode & 0o077 == 0, name
