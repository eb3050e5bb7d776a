"""A small job beside a step of 16,384 samples, for `concurrent_jobs.py --beside`.

The model is tiny, and the small job's user has the weight 10.
"""

import json
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from from_tests import support

USERS: list[dict[str, Any]] = [
    {"name": "large", "token": "the-large-jobs-token"},
    {"name": "small", "token": "the-small-jobs-token", "weight": 10},
]
LAYOUTS = {"in turns": (["--local-worker"], 0), "apart": ([], 1)}
# The large job's samples, and what both jobs say of the worker.
CROWDS = {
    "short samples": (16, {}),
    "long samples fill the rows": (1000, {}),
    "long samples fill the pages": (1000, {"kv_cache_tokens": 16384}),
}


def rate(api: Any, job: str, seconds: float) -> float:
    before = api.GetJob(id=job).step
    time.sleep(seconds)
    return float(api.GetJob(id=job).step - before) / seconds


def measure(folder: Path, model: Path, layout: str, crowd: str, seconds: float) -> dict[str, Any]:
    flags, workers = LAYOUTS[layout]
    length, sizes = CROWDS[crowd]
    (folder / "users.yaml").write_text(json.dumps({"users": USERS}))
    flags = [*flags, f"--users={folder / 'users.yaml'}", f"--model-dir={model}"]
    with support("training").Service(folder, *flags, workers=workers) as service:
        large, small = (support("job_api").Api(service.address, token=u["token"]) for u in USERS)

        def submit(api: Any, **settings: Any) -> str:
            settings |= {"max_steps": 10**6, "log_completions": False, **sizes}
            spec = support("job_service").small_spec(folder, model, **settings)
            return str(api.SubmitJob(spec=spec).id)

        def generated() -> float:
            request = urllib.request.Request(service.http + "/metrics", headers=admin)
            with urllib.request.urlopen(request) as reply:
                lines = reply.read().decode().splitlines()
            return sum(float(line.split()[-1]) for line in lines if line.startswith(counter))

        admin = dict(service.api.metadata())
        counter = "cohort_worker_generated_tokens_total"
        job = submit(small)
        small.await_step(job, 5)
        alone = rate(small, job, seconds / 4)
        small.CancelJob(id=job)
        small.await_state(job, support("job_api").api.Job.CANCELLED)

        time.sleep(1)  # For the worker's next heartbeat.
        start = generated()
        crowding = submit(
            large, prompts_per_step=1024, num_generations=16, max_completion_length=length
        )
        while generated() < start + 20_000:
            if error := large.GetJob(id=crowding).error:
                raise SystemExit(error)
            time.sleep(0.1)
        start, job = generated(), submit(small)
        beside = rate(small, job, seconds)
        others = generated() - start - small.GetJob(id=job).usage.generated_tokens
        return {
            "worker": layout,
            "crowd": crowd,
            "alone_steps_per_s": alone,
            "beside_steps_per_s": beside,
            "large_steps": large.GetJob(id=crowding).step,
            "large_tokens_per_s": max(others, 0) / seconds,
        }


def compare(seconds: float) -> bool:
    """Returns whether the small job took steps beside every crowd."""
    rates = []
    with tempfile.TemporaryDirectory() as models:
        model = support("tiny_models").tiny_model("qwen3", models)
        for layout in LAYOUTS:
            for crowd in CROWDS:
                with tempfile.TemporaryDirectory() as folder:
                    figures = measure(Path(folder), model, layout, crowd, seconds)
                print(json.dumps(figures), flush=True)
                rates.append(figures["beside_steps_per_s"])
    return all(rates)
