"""Reward servers on loopback: the package's own, and scripted ones for both protocols."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
from cohort.v1.reward_pb2 import ScoreRequest, ScoreResponse

from support.paths import ROOT

# Turns off gRPC's own poll every 5 s, so that a client which depends on it stalls for 20 s.
NO_BACKUP_POLL = {"GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS": "0"}


def python_environment(**variables):
    """An environment in which Python rewards run under this interpreter and find the package."""
    path = filter(None, [str(ROOT / "python/src"), os.environ.get("PYTHONPATH")])
    ours = {"PYTHONPATH": os.pathsep.join(path), "COHORT_PYTHON": sys.executable}
    return {**os.environ, **ours, **variables}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


@contextlib.contextmanager
def closed_port():
    """An address that refuses connections, until a server is told to listen on it.

    The system gives the port to nothing else meanwhile.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


class ServerProcess:
    """Runs a Python program that prints `listening on HOST:PORT`."""

    def __init__(self, folder, *arguments, **variables):
        self._log = folder / "server.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments), "--listen=127.0.0.1:0"],
                env=python_environment(**variables),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.greeting = self.process.stdout.readline()
        found = re.match(r"listening on ([\d.:]+)", self.greeting)
        assert found, self.log()
        self.address = found[1]

    def log(self):
        return self._log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()


class Refusal(Exception):
    """Makes a scripted server answer with an error: `unavailable`, `invalid` or `forbidden`."""


def lengths(texts):
    return list(map(len, texts))


class _Scripted:
    """`answer(texts)` gives the scores. It is not asked about the empty first request."""

    def __init__(self, answer):
        self.answer = answer
        self.requests = []
        self.authorization = None
        self.closing = threading.Event()

    def _scores(self, request, texts):
        if not texts:
            return []
        self.requests.append(request)
        return self.answer(texts)

    def __enter__(self):
        return self


class GrpcServer(_Scripted):
    kind = "grpc"

    def __init__(self, answer, port=0):
        super().__init__(answer)
        method = grpc.unary_unary_rpc_method_handler(
            self._score, ScoreRequest.FromString, ScoreResponse.SerializeToString
        )
        service = grpc.method_handlers_generic_handler("cohort.v1.RewardService", {"Score": method})
        self._server = grpc.server(ThreadPoolExecutor(16), [service])
        self.address = f"127.0.0.1:{self._server.add_insecure_port(f'127.0.0.1:{port}')}"
        self._server.start()

    def _score(self, request, context):
        self.authorization = dict(context.invocation_metadata()).get("authorization")
        try:
            scores = self._scores(request, [one.text for one in request.completions])
        except Refusal as refusal:
            code = {
                "unavailable": grpc.StatusCode.UNAVAILABLE,
                "invalid": grpc.StatusCode.INVALID_ARGUMENT,
                "forbidden": grpc.StatusCode.PERMISSION_DENIED,
            }
            context.abort(code[str(refusal)], "as scripted")
        return ScoreResponse(scores=[{"value": s} for s in scores], metrics={"size": len(scores)})

    def __exit__(self, *exception):
        self.closing.set()
        self._server.stop(0).wait()


class StepLimit(GrpcServer):
    """Scores by length, but only a job's first `steps`, so that it cannot outrun its test."""

    def __init__(self, steps=0):
        super().__init__(lengths)
        self.steps = steps

    def _score(self, request, context):
        while request.completions and request.step >= self.steps and context.is_active():
            time.sleep(0.01)
        return super()._score(request, context)


class HttpServer(_Scripted):
    """Speaks OpenRLHF's format."""

    kind = "http"

    def __init__(self, answer):
        super().__init__(answer)
        respond = self._respond

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                code, reply = respond(request, self.headers["Authorization"])
                with contextlib.suppress(ConnectionError):
                    self.send_response(code)
                    self.end_headers()
                    self.wfile.write(json.dumps(reply).encode())

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self._server.server_port}/get_reward"
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()

    def _respond(self, request, authorization):
        self.authorization = authorization
        pairs = zip(request["query"], request["prompts"], strict=True)
        try:
            scores = self._scores(request, [query.removeprefix(prompt) for query, prompt in pairs])
        except Refusal as refusal:
            return {"unavailable": 503, "invalid": 400, "forbidden": 403}[str(refusal)], {}
        return 200, {"rewards": scores, "extra_logs": {"size": [len(scores)] * len(scores)}}

    def __exit__(self, *exception):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
