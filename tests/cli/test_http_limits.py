"""Clients that leave, and bodies that are large, chunked or mislabelled, at each HTTP server."""

import contextlib
import gzip
import http.client
import json
import re
import signal
import socket
import sys
import time
import urllib.parse
from pathlib import Path

import pytest
from cohort._episodes.endpoint import Endpoint, Reply
from support.chains import chain_model
from support.reference import random_adapter
from support.serving import serving
from support.training import Process, Service

MIB = 1 << 20


def chat(content, **more):
    return json.dumps(
        {"messages": [{"role": "user", "content": content}], "max_tokens": 2, **more}
    ).encode()


def post(url, key, body, **headers):
    """A body that is no bytes goes in chunks."""
    parts = urllib.parse.urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    try:
        connection.request("POST", parts.path, body, {"Authorization": f"Bearer {key}", **headers})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    finally:
        connection.close()


def chunks(mebibytes):
    return (b" " * MIB for _ in range(mebibytes))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Its model never ends an answer."""
    folder = tmp_path_factory.mktemp("endless")
    model = chain_model(folder / "model", "qwen3", [None, "on ", "on ", None])
    with serving(random_adapter(model, folder / "adapter"), folder, context=16000) as connected:
        yield connected


@pytest.fixture(params=["serve", "agent"])
def server(request, monkeypatch):
    """The address of chat completions, and its key."""
    if request.param == "serve":
        client = request.getfixturevalue("client")
        yield f"{client.base_url}chat/completions", client.api_key
        return
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    with Endpoint() as endpoint:
        url, key = endpoint.open(lambda body: Reply(200, "application/json", '{"choices": []}'))
        yield f"{url}/chat/completions", key
        endpoint.shutdown()


def test_a_body_is_json_whatever_it_is_called_and_however_it_comes(server):
    body = chat("a " * 4500)
    for kind in ("application/x-www-form-urlencoded", "multipart/form-data; boundary=a"):
        status, text = post(*server, body, **{"Content-Type": kind})
        assert (status, "choices" in json.loads(text)) == (200, True)
    assert post(*server, iter([body[:99], body[99:]]))[0] == 200
    assert post(*server, body[:-1])[0] == 400


def test_a_client_that_is_still_sending_reads_its_refusal(server):
    url, key = server
    for body in (chat("a" * 60_000_000), chunks(200)):
        status, text = post(url, key, body)
        assert (status, "over 32 MiB" in text) == (413, True)
    assert post(url, key, b"", **{"Content-Length": str(1 << 40)})[0] == 413
    assert post(url, "wrong", chat("a" * 20 * MIB))[0] == 401


def test_serve_refuses_a_huge_prompt_in_little_memory(client):
    def peak():
        status = Path(f"/proc/{client.server.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    before, text, base = peak(), "a b " * 7 * MIB, str(client.base_url)
    tool = {"function": {"name": "f", "description": text}}
    for path, body in [
        ("chat/completions", chat(text)),
        ("chat/completions", chat("a", tools=[tool])),
        ("chat/completions", chat("a", chat_template_kwargs={"a": [[]] * 7 * MIB})),
        ("chat/completions", chat("a", metadata=dict.fromkeys(range(500_000), 1))),
        ("completions", json.dumps({"prompt": text}).encode()),
    ]:
        assert post(base + path, client.api_key, body)[0] == 400
    packed = gzip.compress(b" " * 100 * MIB, 1)
    assert (
        post(base + "completions", client.api_key, packed, **{"Content-Encoding": "gzip"})[0] == 413
    )
    assert peak() - before < 400 * MIB


@pytest.mark.parametrize("stream", [False, True])
def test_serve_stops_decoding_for_clients_that_leave(client, stream):
    def busy_ticks():
        def ticks():
            fields = Path(f"/proc/{client.server.pid}/stat").read_text().rpartition(")")[2].split()
            return int(fields[11]) + int(fields[12])

        before = ticks()
        time.sleep(0.5)
        return ticks() - before

    body = chat("Go.", max_tokens=15_000, stream=stream)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: Bearer {client.api_key}\r\n"
    sockets = []
    for _ in range(24):
        sockets.append(socket.create_connection((client.base_url.host, client.base_url.port)))
        sockets[-1].sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    assert any(busy_ticks() > 2 for _ in range(20))
    for connection in sockets:
        connection.close()
    assert post(f"{client.base_url}chat/completions", client.api_key, chat("Hi"))[0] == 200
    assert busy_ticks() <= 2


def test_the_servers_of_metrics_take_no_body(tmp_path):
    with Service(tmp_path, workers=0) as service:
        assert post(service.http + "/metrics", "", chunks(200))[0] == 405
    (tmp_path / "reward.py").write_text("def score(completions): ...")
    command = [
        "cohort.reward_server",
        f"{tmp_path}/reward.py:score",
        "--listen=127.0.0.1:0",
        "--http=127.0.0.1:0",
    ]
    huge = {"Content-Length": str(1 << 40)}
    with Process(tmp_path / "log", "-m", *command, program=sys.executable) as rewards:
        assert post(rewards.wait_for(r"http://\S+")[0], "", b"", **huge)[0] == 501
        rewards.popen.terminate()
        rewards.wait()


def test_many_clients_can_connect_while_the_server_is_busy(client):
    address = client.base_url.host, client.base_url.port
    with contextlib.ExitStack() as stack:
        stack.callback(client.server.popen.send_signal, signal.SIGCONT)
        client.server.popen.send_signal(signal.SIGSTOP)
        sockets = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(64)]
        for one in sockets:
            one.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        client.server.popen.send_signal(signal.SIGCONT)
        assert [one.recv(12) for one in sockets] == [b"HTTP/1.1 200"] * 64
