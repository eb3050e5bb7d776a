"""The HTTP port and the page, in states that a real job seldom reaches."""

import json
import os
import subprocess
import urllib.error
import urllib.request
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.answers import CONVERSATIONS
from support.paths import BUILD
from support.programs import run_program
from support.reference import random_adapter
from support.training import train, write_sft_job

TOKEN = "open-sesame"
MARKUP = (
    "</script><script>document.title = 'ran'</script><!--"
    "<img src=x onerror=\"document.title = 'ran'\"><b id=made>{{script}} &amp; é😀</b>"
)


class Driver:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        self.address = f"127.0.0.1:{int(process.stdout.readline())}"

    def tell(self, verb, message=""):
        print(verb, json.dumps(message), file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"

    def get(self, path, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(f"http://{self.address}{path}", headers=headers)
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    def begin(self):
        spec = {"model": "org/tiny", "output_dir": str(self.folder), "log_completions": True}
        self.tell("begin", spec | {"rewards": [{"name": "exact"}]})

    def step(self, step):
        times = {"step_time": 10, "time/rollout": 5, "time/learn": 3, "time/all_reduce": 1}
        values = times | {"reward": step / 10_000, "rewards/exact/errors": 2}
        self.tell("event", {"step": {"step": step, "total_steps": 5000, "values": values}})


@pytest.fixture
def monitor(tmp_path):
    with subprocess.Popen(
        [BUILD / "test/monitor_driver", "127.0.0.1:0", TOKEN, "", "", ""],
        env=os.environ | {"LD_LIBRARY_PATH": str(BUILD / "test/fake_nvml")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield Driver(process, tmp_path)


class Page(HTMLParser):
    """What Chromium made of an address: its elements, and the texts outside scripts."""

    def __init__(self, address, profile):
        super().__init__()
        self.elements, self.texts = [], []
        flags = ["--no-sandbox", "--no-proxy-server", f"--user-data-dir={profile}", "--dump-dom"]
        self.feed(run_program("chromium-headless-shell", *flags, address, timeout=120))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.elements and self.elements[-1][0] not in ("script", "style"):
            self.texts.append(data)


@pytest.mark.parametrize(
    ("phase", "seconds", "health", "alive", "ready"),
    [
        ("loading", 3600, "loading", 200, 503),
        ("learning", 60, "ready", 200, 200),
        ("learning", 3600, "stuck", 503, 503),
        ("loading", 3 * 3600, "stuck", 503, 503),
    ],
)
def test_probes_tell_the_states_apart_without_a_token(
    monitor, phase, seconds, health, alive, ready
):
    monitor.tell("status", {"phase": phase, "seconds_since_progress": seconds})
    assert monitor.get("/healthz", token=None) == (alive, health + "\n")
    assert monitor.get("/readyz", token=None) == (ready, health + "\n")
    assert monitor.metrics()["cohort_health", health] == 1


def test_all_but_the_probes_needs_the_token(monitor):
    for path in ["/", "/metrics", "/report.json"]:
        assert [monitor.get(path, token)[0] for token in (None, "wrong", TOKEN)] == [401, 401, 200]


def test_metrics_follow_the_conventions_and_add_up(monitor):
    worker = 'a "b"\\\n'
    monitor.tell("status", {"workers": [{"name": worker, "policy_version": 2}]})
    monitor.begin()
    for step in (1, 2, 3):
        monitor.step(step)
    run_program("promtool", "check", "metrics", input=monitor.get("/metrics")[1])
    metrics = monitor.metrics()
    phases = {key[1]: v for key, v in metrics.items() if key[0] == "cohort_phase_seconds_total"}
    assert phases == {"rollout": 15, "learn": 6, "all_reduce": 3, "sync": 0, "other": 6}
    assert metrics["cohort_reward_function_errors_total", "exact"] == 6
    assert metrics["cohort_worker_policy_version", worker] == 2
    assert metrics["cohort_gpu_link_degraded", "0000:3b:00.0"] == 1


@pytest.mark.parametrize("live", [True, False], ids=["served", "saved"])
def test_chromium_draws_the_page_and_shows_markup_as_text(monitor, tmp_path, live):
    monitor.tell("status", {"phase": "learning", "workers": [{"name": MARKUP}]})
    monitor.begin()
    for step in (1, 2, 3):
        monitor.step(step)
    completions = [{"text": MARKUP, "reward": 0.75}, {"text": "plain"}]
    turns = [{"role": "assistant", "text": "look()"}, {"role": "tool", "text": MARKUP}]
    completions.append({"turns": turns, "ended": "turn_limit"})
    monitor.tell("event", {"example": {"step": 3, "prompt": MARKUP, "completions": completions}})
    monitor.tell("event", {"warning": MARKUP})
    monitor.tell("end")
    # A browser gives the token as a password.
    address = (
        f"http://user:{TOKEN}@{monitor.address}/" if live else (tmp_path / "report.html").as_uri()
    )
    page = Page(address, tmp_path / "profile")

    assert "Cohort · step 3" in page.texts  # The title, which the markup would change.
    assert page.texts.count(MARKUP) == 5
    at = page.texts.index("look()")
    assert page.texts[at - 1 : at + 4] == [
        "assistant",
        "look()",
        "tool",
        MARKUP,
        "ended by turn limit",
    ]
    assert {"0.75", "unscored", "succeeded", "50%"} <= set(page.texts)
    assert ("next-job" in page.texts) == live
    tags = [tag for tag, _ in page.elements]
    assert tags.count("script") == 2
    assert "img" not in tags
    links = [a.get("src") or a["href"] for _, a in page.elements if {"src", "href"} & set(a)]
    assert links == ["data:,"] + ["?job=next-job"] * live
    rewards = next(a["points"] for tag, a in page.elements if tag == "polyline")
    heights = [float(point.split(",")[1]) for point in rewards.split()]
    assert heights[0] - heights[1] == pytest.approx(heights[1] - heights[2])
    assert heights[0] > heights[2]


@pytest.mark.parametrize(
    ("method", "titles"),
    [("sft", {"Loss", "supervised"}), ("distill", {"KL divergence from the teacher"})],
)
def test_a_job_without_rewards_shows_its_loss(tmp_path, tiny_chat, method, titles):
    teacher = {"adapter": random_adapter(tiny_chat(), tmp_path / "teacher")}
    settings = {"method": method, "teacher": teacher if method == "distill" else None}
    job = write_sft_job(
        tmp_path, tiny_chat(), CONVERSATIONS, eval={"path": "rows.jsonl"}, **settings
    )
    texts = Page((train(job).folder / "report.html").as_uri(), tmp_path / "profile").texts
    words = {word for text in texts for word in text.split(" · ")}
    assert titles | {"Held-out loss"} <= words
    assert not {"Reward", "Flat groups"} & words


def test_a_long_jobs_curves_stay_small_and_true(monitor):
    monitor.begin()
    for step in range(1, 2001):
        monitor.step(step)
    reward = json.loads(monitor.get("/report.json")[1])["job"]["steps"]["reward"]
    assert 200 <= len(reward["values"]) <= 400
    assert reward["values"] == pytest.approx([step / 10_000 for step in reward["steps"]], rel=1e-3)
    assert reward["last"] == 0.2


def test_a_resumed_jobs_curves_hold_only_the_steps_up_to_its_checkpoint(monitor, tmp_path):
    lines = [json.dumps({"step": step, "reward": 0.5}) for step in (1, 2, 3)]
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 4, "rew']))
    monitor.begin()
    monitor.tell("event", {"resumed_from": 2})
    monitor.step(3)
    reward = json.loads(monitor.get("/report.json")[1])["job"]["steps"]["reward"]
    assert reward["values"] == [0.5, 0.5, 0.0003]
