"""An OpenAI-compatible endpoint on loopback, with an address and a key for each episode.

It only carries requests. The worker reads and answers them, with the code of `cohort serve`.
"""

import contextlib
import hmac
import json
import os
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MAX_REQUEST_BYTES = 32 << 20
MODELS = {
    "object": "list",
    "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "cohort"}],
}


@dataclass(frozen=True)
class Reply:
    status: int
    content_type: str
    body: str


def _refusal(status: int, code: str, message: str) -> Reply:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return Reply(status, "application/json", json.dumps({"error": error}))


ENDED = _refusal(401, "invalid_api_key", "the key is wrong, or its episode has ended")
_TOO_LARGE = _refusal(413, "request_too_large", "the request is over 32 MiB")

# Takes the body of a request for a chat completion.
Complete = Callable[[str], Reply]


class Endpoint(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.episodes: dict[str, tuple[str, Complete]] = {}
        # Clients would otherwise send the key and the conversation to a cluster's proxy.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ.update(
            dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join(filter(None, [direct, "127.0.0.1"])))
        )
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def open(self, complete: Complete) -> tuple[str, str]:
        """Returns a base_url and its key."""
        name, key = secrets.token_hex(8), secrets.token_hex(24)
        self.episodes[name] = key, complete
        return f"http://127.0.0.1:{self.server_port}/{name}/v1", key

    def close(self, base_url: str) -> None:
        self.episodes.pop(base_url.split("/")[-2], None)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that gives up is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def do_POST(self) -> None:
        self._is_unread = "Content-Length" in self.headers or "Transfer-Encoding" in self.headers
        reply = self._answer()
        body = reply.body.encode()
        self.send_response(reply.status)
        if self._is_unread:
            self.send_header("Connection", "close")
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        if self._is_unread:
            self._drain()

    do_GET = do_POST

    def _answer(self) -> Reply:
        name, _, route = self.path.partition("?")[0].lstrip("/").partition("/v1/")
        key, complete = self.server.episodes.get(name, ("", None))
        given = self.headers.get("Authorization", "").encode()
        if complete is None or not hmac.compare_digest(given, f"Bearer {key}".encode()):
            return ENDED
        if (self.command, route.strip("/")) == ("GET", "models"):
            return Reply(200, "application/json", json.dumps(MODELS))
        if (self.command, route.strip("/")) != ("POST", "chat/completions"):
            return _refusal(404, "unknown_url", "there are only /chat/completions and /models")
        try:
            body = self._read_body()
            if body is None:
                return _TOO_LARGE
            self._is_unread = False
            # Python's clients may send half of a character, which is no text to the worker.
            text = json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace")
        except (ValueError, RecursionError):
            return _refusal(400, "invalid_request", "the request's body is not JSON")
        return complete(text.decode())

    def _read_body(self) -> bytes | None:
        """None for one that is too large."""
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            size = int(self.headers.get("Content-Length", "0"))
            return self.rfile.read(size) if 0 <= size <= MAX_REQUEST_BYTES else None
        body = bytearray()
        while size := int(self.rfile.readline(1024).partition(b";")[0], 16):
            if not 0 < size <= MAX_REQUEST_BYTES - len(body):
                return None
            body += self.rfile.read(size)
            self.rfile.readline(2)
        while self.rfile.readline(1024).strip():
            pass
        return bytes(body)

    def _drain(self) -> None:
        """Closing with bytes unread resets the connection before the client has read its reply."""
        self.connection.settimeout(0.5)
        deadline = time.monotonic() + 5
        with contextlib.suppress(OSError):
            while time.monotonic() < deadline and self.connection.recv(1 << 18):
                pass

    def log_message(self, format: str, *args: object) -> None:
        pass
