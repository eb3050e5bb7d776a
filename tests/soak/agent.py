"""The soak's agent: three short turns, with a wait for faults to strike in."""

import json
import time
import urllib.request
import zlib


def run(base_url, api_key, prompt, **row):
    prompt = [{"role": "user", "content": prompt}]
    for _ in range(3):
        body = json.dumps({"messages": prompt, "max_tokens": 2}).encode()
        headers = {"Authorization": f"Bearer {api_key}"}
        request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
        with urllib.request.urlopen(request) as reply:
            answer = json.load(reply)["choices"][0]["message"]
        prompt = [*prompt, answer, {"role": "user", "content": "Go on."}]
        time.sleep(0.02)
    return zlib.crc32(json.dumps(prompt).encode()) / 2**32
