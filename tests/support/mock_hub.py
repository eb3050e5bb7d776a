"""A hub on loopback, whose large files lie on a second server, as the real one's do."""

import hashlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

_LARGE = (".safetensors", ".parquet")


def etag(name, content):
    if name.endswith(_LARGE):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, code, headers=(), body=b"", cut=None):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def do_GET(self):
        self.server.answer(self, unquote(urlsplit(self.path).path))

    def do_HEAD(self):
        self.do_GET()


class MockHub:
    """Serves the repository "org/model", which was once named "org/old", or another one."""

    def __init__(self, repository="org/model"):
        self.repository = repository
        self.page_size = 1000  # Of a list of files.
        self.limit_next_page = False  # The next request for a later page gets a 429.
        self.commits = {}
        self.refs = {}
        self.token = None  # If set, the model is gated.
        self.private = False  # Without the token, it is not even listed.
        self.expired = None  # A token for which every request gets a 401.
        self.outage = 0  # So many requests get a 503.
        self.limited_until = 0  # Until then requests get a 429, with the headers of `limit`.
        self.limit = {}
        # What goes wrong with the next downloads of large files: cut, stall, corrupt or whole.
        self.faults = []
        self.requests = []  # (method, path, headers), of both servers.
        self.stalled = threading.Event()
        self.release = threading.Event()
        self._servers = []
        self.endpoint = self._serve(self._answer)
        self._storage = self._serve(self._answer_from_storage).replace("127.0.0.1", "localhost")

    def publish(self, files, ref="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = dict(files)
        self.refs[ref] = commit
        return commit

    def use(self, monkeypatch, home):
        """Makes it the hub of the processes that the test starts."""
        for name in [n for n in os.environ if n.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", self.endpoint)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")

    def close(self):
        self.release.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()
        self._servers = []

    def downloads(self):
        """Returns the names of the files that were asked for."""
        paths = [
            path for method, path, _ in self.requests if method == "GET" and "/resolve/" in path
        ]
        return [path.split("/resolve/")[1].split("/", 1)[1] for path in paths]

    def _serve(self, answer):
        def record_and_answer(request, path):
            self.requests.append((request.command, path, request.headers))
            answer(request, path)

        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.answer = record_and_answer
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._servers.append(server)
        return f"http://127.0.0.1:{server.server_port}"

    def _answer(self, request, path):
        if self.outage > 0:
            self.outage -= 1
            return request.reply(503)
        if time.time() < self.limited_until:
            return request.reply(429, self.limit)
        if "/org/old/" in path:
            return request.reply(307, {"Location": request.path.replace("/old/", "/model/")})
        given = request.headers["Authorization"]
        if self.expired and given == f"Bearer {self.expired}":
            return request.reply(401, {"X-Error-Message": "Invalid credentials"})
        if f"/{self.repository}/" not in path or (self.private and given != f"Bearer {self.token}"):
            return request.reply(401, {"X-Error-Code": "RepoNotFound"})
        verb, rest = path.split(f"/{self.repository}/")[1].split("/", 1)
        revision, name = rest.split("/", 1) if verb == "resolve" else (rest, None)
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            return request.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if verb == "revision":
            listing = {"sha": commit, "siblings": [{"rfilename": file} for file in files]}
            if (card := files.get("README.md", b"")).startswith(b"---"):
                listing["cardData"] = yaml.safe_load(card.split(b"---")[1])
            return request.reply(200, body=json.dumps({"id": self.repository, **listing}).encode())
        if verb == "tree":
            return self._answer_with_page(request, files)
        if self.token and given != f"Bearer {self.token}":
            return request.reply(401, {"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit}
        if name not in files:
            return request.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        tag = f'"{etag(name, files[name])}"'
        if not name.endswith(_LARGE):
            return request.reply(200, headers | {"ETag": f"W/{tag}"}, files[name])
        headers |= {"X-Linked-Etag": tag, "X-Linked-Size": len(files[name])}
        return request.reply(302, headers | {"Location": f"{self._storage}/{commit}/{name}"})

    def _answer_with_page(self, request, files):
        url = urlsplit(request.path)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        if start and self.limit_next_page:
            self.limit_next_page = False
            return request.reply(429, {"RateLimit": '"api";r=0;t=1'})
        folders = {os.path.dirname(name) for name in files} - {""}
        entries = [{"type": "directory", "oid": "0", "path": name} for name in sorted(folders)]
        entries += [
            {"type": "file", "oid": etag(name, content), "size": len(content), "path": name}
            for name, content in files.items()
        ]
        end = start + self.page_size
        link = f'<{self.endpoint}{url.path}?recursive=true&cursor={end}>; rel="next"'
        headers = {"Link": link} if end < len(entries) else {}
        return request.reply(200, headers, json.dumps(entries[start:end]).encode())

    def _answer_from_storage(self, request, path):
        commit, name = path[1:].split("/", 1)
        content = self.commits[commit][name]
        fault = self.faults.pop(0) if self.faults else None
        start = 0 if fault == "whole" else int(request.headers.get("Range", "bytes=0-")[6:-1])
        body = bytes(len(content) - start) if fault == "corrupt" else content[start:]
        cut = len(body) // 2 if fault in ("cut", "stall") else None
        request.reply(206 if start else 200, body=body, cut=cut)
        if fault == "stall":
            self.stalled.set()
            self.release.wait(60)
            request.wfile.write(body[cut:])
