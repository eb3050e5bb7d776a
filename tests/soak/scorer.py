"""The soak's reward server, in OpenRLHF's format. Its delay leaves the CPUs partly idle."""

import json
import sys
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(0.1)
        scores = [zlib.crc32(query.encode()) / 2**32 for query in request["query"]]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"rewards": scores}).encode())


if __name__ == "__main__":
    ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
