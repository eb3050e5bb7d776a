"""An OpenAI-compatible endpoint on loopback, with an address and a key for each episode."""

import hmac
import json
import os
import secrets
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from cohort._episodes.openai_format import Json, RefusedError, to_events, to_request

MAX_REQUEST_BYTES = 32 << 20
MODELS = {
    "object": "list",
    "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "cohort"}],
}

# Takes a request and its model's name, and returns a chat completion.
Complete = Callable[[Json, str], Json]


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
        try:
            kind, body = self._answer()
            self.send_response(200)
        except RefusedError as refusal:
            kind, body = "application/json", json.dumps(refusal.body).encode()
            self.send_response(refusal.status)
            self.send_header("Connection", "close")  # The request may be unread.
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def _answer(self) -> tuple[str, bytes]:
        name, _, route = self.path.partition("?")[0].lstrip("/").partition("/v1/")
        key, complete = self.server.episodes.get(name, ("", None))
        given = self.headers.get("Authorization", "").encode()
        if complete is None or not hmac.compare_digest(given, f"Bearer {key}".encode()):
            raise RefusedError(401, "invalid_api_key", "the key is wrong, or its episode has ended")
        if (self.command, route.strip("/")) == ("GET", "models"):
            return "application/json", json.dumps(MODELS).encode()
        if (self.command, route.strip("/")) != ("POST", "chat/completions"):
            raise RefusedError(404, "unknown_url", "there are only /chat/completions and /models")
        body = self._read_body()
        completion = complete(to_request(body), str(body.get("model", "policy")))
        if not body.get("stream"):
            return "application/json", json.dumps(completion).encode()
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        return "text/event-stream", to_events(completion, with_usage)

    def _read_body(self) -> Any:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            raise RefusedError(411, "invalid_request", "the request needs a Content-Length")
        if int(length) > MAX_REQUEST_BYTES:
            raise RefusedError(413, "request_too_large", "the request is over 32 MiB")
        try:
            return json.loads(self.rfile.read(int(length)))
        except (ValueError, RecursionError):
            raise RefusedError(400, "invalid_request", "the request is not JSON") from None

    def log_message(self, format: str, *args: object) -> None:
        pass
