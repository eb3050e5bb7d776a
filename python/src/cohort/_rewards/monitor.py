"""What the server tells its operator: each kind of failure once, health, and metrics."""

import re
import socket
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)

from cohort._rewards.messages import Failure, Scores

_MAX_REPORTS = 100


def printable(text: str) -> str:
    """Escapes what a terminal would obey, since an exception may quote a row or a completion."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)


class Monitor:
    def __init__(self, name: str, shows_messages: bool) -> None:
        """An exception's message may quote a row, so only the rows' owner may be shown it."""
        self._name = name
        self._shows_messages = shows_messages
        self._seen: set[str] = set()
        self._registry = registry = CollectorRegistry()
        self._completions = Counter(
            "cohort_reward_server_completions",
            "Completions answered, by result.",
            ["result"],
            registry=registry,
        )
        self._failures = Counter(
            "cohort_reward_server_failures",
            "Calls of the function that failed, by kind.",
            ["kind"],
            registry=registry,
        )
        self._seconds = Histogram(
            "cohort_reward_server_request_seconds",
            "The time to answer a request.",
            buckets=(0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300),
            registry=registry,
        )
        for result in ("scored", "not_applicable", "failed"):
            self._completions.labels(result)
        for kind in ("error", "timeout", "crash"):
            self._failures.labels(kind)

    def record_failure(self, failure: Failure) -> None:
        self._failures.labels(failure.kind).inc()
        if failure.summary in self._seen or len(self._seen) >= _MAX_REPORTS:
            return
        self._seen.add(failure.summary)
        heading = f"The {self._name} failed: {failure.summary}. Repeats are not shown."
        hidden = failure.frames is not None and not self._shows_messages
        detail = (
            f"{failure.frames}--log-exceptions shows its message." if hidden else failure.traceback
        )
        print(printable(f"{heading}\n{detail}".rstrip()), file=sys.stderr, flush=True)

    def record_request(self, scores: Scores, seconds: float) -> None:
        self._seconds.observe(seconds)
        for value in scores.values:
            result = "failed" if isinstance(value, Failure) else "scored"
            self._completions.labels("not_applicable" if value is None else result).inc()

    def serve_http(self, host: str, port: int, processes: Callable[[], int]) -> int:
        """Serves /healthz and /metrics for the life of the process, and returns the port."""
        registry = self._registry
        gauge = Gauge("cohort_reward_server_processes", "The pool's size.", registry=registry)
        gauge.set_function(processes)

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                path = self.path.partition("?")[0]
                code, kind, body = 404, "text/plain", b"not found\n"
                if path == "/metrics":
                    code, kind, body = 200, CONTENT_TYPE_LATEST, generate_latest(registry)
                elif path == "/healthz":
                    code, body = (200, b"ok\n") if processes() else (503, b"no process loads\n")
                self.send_response(code)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: object) -> None:
                pass

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        server = Server((host, port), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server.server_port
