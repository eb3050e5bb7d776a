"""The stand-alone reward server, as a process that is called over gRPC."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from cohort.v1.reward_pb2 import ScoreRequest, ScoreResponse
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families
from support.reward_servers import ServerProcess, is_running, python_environment, wait_until

UNRULY = Path(__file__).with_name("unruly.py")
SERVER = ["-m", "cohort.reward_server"]


def serve(folder, *flags, function=f"{UNRULY}:reward", **variables):
    return ServerProcess(folder, *SERVER, function, *flags, **variables)


def score(server, *texts, token=None, credentials=None):
    """Each completion's value, or its error."""
    request = ScoreRequest(completions=[{"text": text} for text in texts])
    metadata = [("authorization", f"Bearer {token}")] if token else []
    if credentials:
        name = [("grpc.ssl_target_name_override", "localhost")]
        channel = grpc.secure_channel(server.address, credentials, name)
    else:
        channel = grpc.insecure_channel(server.address)
    with channel:
        call = channel.unary_unary("/cohort.v1.RewardService/Score")
        reply = ScoreResponse.FromString(call(request.SerializeToString(), 120, metadata))
    return [one.error or one.value for one in reply.scores]


def fetch(server, path):
    root = re.search(r"http://[\d.:]+", server.greeting)[0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(root + path, timeout=30).read().decode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--processes=2", "--timeout-seconds=1", "--log-exceptions"]
    with serve(tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.mark.parametrize(
    ("order", "result", "source"),
    [
        ("loop", "no result within 1 s", "unruly.py.{3}line 15 in obey"),
        ("throw", "KeyError at unruly.py line 17", "KeyError: 'a secret of the row'"),
        ("exit", "SystemExit at unruly.py line 19", r"sys.exit\(3\)"),
        ("vanish", "its process ended with exit code 4", "exit code 4"),
        ("crash", "its process ended with signal 11", "unruly.py.{3}line 23 in obey"),
    ],
)
def test_one_bad_sample_of_16_spoils_no_other_and_is_shown_once(server, order, result, source):
    texts = [order if n == 5 else str(n) for n in range(16)]
    assert score(server, *texts) == [result if n == 5 else n for n in range(16)]
    assert len(re.findall(source, server.log())) == 1


def test_printing_disturbs_nothing(server):
    assert score(server, "1", "print", "2") == [1, -1, 2]
    assert server.log().count("noise\n") == 20_000


def test_a_hung_function_is_killed_with_its_subprocess(server, tmp_path):
    assert score(server, f"spawn {tmp_path / 'pids'}") == ["no result within 1 s"]
    wait_until(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())))


def test_groups_run_side_by_side_and_a_stop_lets_them_finish(tmp_path):
    (room := tmp_path / "room").mkdir()
    with serve(tmp_path) as server, ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda _: score(server, f"meet {room}"), range(2))) == [[-1], [-1]]
        pids = os.listdir(room)
        (room := tmp_path / "other").mkdir()
        call = threads.submit(score, server, f"meet {room}")
        wait_until(lambda: os.listdir(room))
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.3)
        (room / "guest").touch()
        assert call.result() == [-1]
        assert server.process.wait(30) == 0
        assert not any(map(is_running, pids))


def test_a_killed_server_leaves_no_busy_process(tmp_path):
    (room := tmp_path / "room").mkdir()
    with ThreadPoolExecutor() as threads, serve(tmp_path) as server:
        threads.submit(score, server, f"meet {room}")
        wait_until(lambda: os.listdir(room))
    wait_until(lambda: not is_running(os.listdir(room)[0]))


def test_a_completion_is_not_blamed_for_a_process_that_died_before_reading_it(tmp_path):
    with serve(tmp_path, "--processes=1", function=f"{UNRULY}:reward") as server:
        pid = int(score(server, "pid")[0])
        os.kill(pid, signal.SIGSTOP)
        killer = threading.Timer(0.5, os.kill, (pid, signal.SIGKILL))
        killer.start()
        assert score(server, "7") == [7]
        killer.join()


def test_a_process_that_dies_idle_is_replaced_with_the_code_of_the_start(tmp_path):
    copy = Path(shutil.copy(UNRULY, tmp_path))
    with serve(tmp_path, "--processes=1", function=f"{copy}:reward") as server:
        pid = int(score(server, "pid")[0])
        copy.write_text("def reward(completions): return [0]")
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
        assert score(server, "7") == [7]


def test_health_and_metrics(tmp_path):
    with serve(tmp_path, "--http=127.0.0.1:0") as server:
        score(server, "1", "throw", "2")
        with grpc.insecure_channel(server.address) as channel:
            health = HealthStub(channel).Check(HealthCheckRequest(), timeout=30)
        assert health.status == HealthCheckResponse.SERVING
        assert fetch(server, "/healthz") == "ok\n"
        samples = {
            (sample.name.removeprefix("cohort_reward_server_"), *sample.labels.values()): sample[2]
            for family in text_string_to_metric_families(fetch(server, "/metrics"))
            for sample in family.samples
        }
    assert samples["completions_total", "scored"] == 2
    assert samples["completions_total", "failed"] == 1
    assert samples["failures_total", "error"] == 2
    assert samples[("request_seconds_count",)] == 1


def test_a_function_that_no_longer_loads_is_unhealthy_until_it_does(tmp_path):
    (needed := tmp_path / "needed").touch()
    (file := tmp_path / "fragile.py").write_text(f"open('{needed}')\n{UNRULY.read_text()}")
    with serve(tmp_path, "--http=127.0.0.1:0", function=f"{file}:reward") as server:
        needed.unlink()
        score(server, "vanish")
        assert "FileNotFoundError" in score(server, "1")[0]
        with pytest.raises(urllib.error.HTTPError, match="503"):
            fetch(server, "/healthz")
        needed.touch()
        assert score(server, "1") == [1]
        assert fetch(server, "/healthz") == "ok\n"


def test_tls_and_a_token(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    openssl = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    rest = ["-addext", "subjectAltName=DNS:localhost", "-out", cert, "-keyout", key]
    subprocess.run([*openssl.split(), *rest], check=True, capture_output=True)
    trust = grpc.ssl_channel_credentials(cert.read_bytes())
    with serve(tmp_path, "--tls-cert", cert, "--tls-key", key, COHORT_REWARD_TOKEN="s3") as server:
        assert score(server, "1", token="s3", credentials=trust) == [1]
        for token in (None, "s4"):
            with pytest.raises(grpc.RpcError) as refusal:
                score(server, "1", token=token, credentials=trust)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py:reward"], "cannot read absent.py"),
        ([f"{UNRULY}:other"], "there is no function other"),
        (["broken.py:reward"], "SyntaxError"),
        (["absent.py:reward", "--listen=0.0.0.0:0"], "Set COHORT_REWARD_TOKEN or --insecure"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, arguments, message):
    (tmp_path / "broken.py").write_text("def reward(:")
    command = [sys.executable, *SERVER, *arguments]
    result = subprocess.run(
        command, cwd=tmp_path, env=python_environment(), capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
