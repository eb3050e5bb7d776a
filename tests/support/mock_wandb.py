"""As much of W&B's server as its library needs to send a run, and to resume it."""

import gzip
import http.server
import json
import threading

_OWNER = {"id": "1", "name": "team"}


class MockWandb(http.server.ThreadingHTTPServer):
    """While `failure` is an HTTP status, rows get that and are not kept."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows, self.summary, self.config = [], "{}", None
        self.failure, self.refused = None, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def variables(self, home):
        homes = {f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "DATA", "CONFIG")}
        return homes | {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "a" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_INIT_TIMEOUT": "200",
            "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1",
        }

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, query, variables):
        if "upsertBucket" in query:
            self.config = variables.get("config") or self.config
            project = {"id": "1", "name": "cohort", "entity": _OWNER}
            run = {"id": "1", "name": variables.get("name") or "run", "project": project}
            return {"upsertBucket": {"bucket": run}}
        if "historyTail" in query:
            run = self.config and {
                "id": "1",
                "name": variables["name"],
                "config": self.config,
                "wandbConfig": '{"t": {}}',
                "summaryMetrics": self.summary,
                "historyLineCount": len(self.rows),
                "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
                "eventsTail": "[]",
                "eventsLineCount": 0,
                "logLineCount": 0,
            }
            return {"model": {"id": "1", "name": "cohort", "entity": _OWNER, "bucket": run}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "team", "username": "ann", "flags": "{}"}}
        return {}

    def take(self, files):
        if history := files.get("wandb-history.jsonl"):
            self.rows[history["offset"] :] = map(json.loads, history["content"])
        if summary := files.get("wandb-summary.json"):
            self.summary = summary["content"][-1]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        status, reply = 200, {}
        if self.path.endswith("/graphql"):
            request = json.loads(body)
            reply = {"data": self.server.answer(request["query"], request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            if status := self.server.failure:
                self.server.refused += 1
            else:
                self.server.take(json.loads(body).get("files") or {})
        self.send_response(status or 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
