"""Starts the Compose file's services on hosts of their own, with a real Prometheus."""

import json
import urllib.parse

import pytest
import yaml
from support.manifests import DEPLOY, render_compose
from support.programs import program, run_program

TOKEN = "open-sesame"
API = "http://127.0.0.1:9090/api/v1/"


def dashboard_queries():
    return [
        target["expr"].replace("$instance", "learner:9400").replace("$__rate_interval", "5m")
        for path in sorted(DEPLOY.glob("grafana/dashboards/*.json"))
        for panel in json.loads(path.read_text())["panels"]
        for target in panel.get("targets", [])
    ]


def start_prometheus(hosts):
    """With the project's scrape config, but faster, and with the token where the test has it."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["authorization"]["credentials_file"] = "token"
    (hosts.folder / "token").write_text(TOKEN)
    (hosts.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    hosts.start(
        "prometheus",
        [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"],
        folder=hosts.folder,
    )


def query_url(query, **parameters):
    return f"{API}query?{urllib.parse.urlencode({'query': query, **parameters})}"


def await_query(hosts, query):
    command = 'promtool query instant http://127.0.0.1:9090 "$0" | grep -q ='
    hosts.await_success("prometheus", ["sh", "-c", command, query])


def test_every_dashboard_query_has_data_after_a_job(hosts, image, job_in_data):
    job = job_in_data(
        beta=0.05, teacher={}, max_steps=3, eval={"path": "rows.jsonl", "max_rows": 2}
    )
    services = render_compose(
        COHORT_TOKEN=TOKEN,
        COHORT_DATA=str(job.parent),
        COHORT_LEARNER_DEVICE="cpu",
        COHORT_ROLLOUT_DEVICE="cpu",
    )["services"]
    for name in ("learner", "rollout", "prometheus"):
        hosts.add(name)
    start_prometheus(hosts)
    for name in ("learner", "rollout"):
        mounts = []
        for volume in services[name]["volumes"]:
            (hosts.folder / volume["source"]).mkdir(exist_ok=True)
            mounts.append(
                (hosts.folder / volume["source"], volume["target"], volume.get("read_only"))
            )
        command = ["cohort", *services[name]["command"]]
        hosts.start(name, command, image | services[name]["environment"], mounts=mounts)
    await_query(hosts, "cohort_workers == 1")

    env = image | {"COHORT_TOKEN": TOKEN}
    job_id = hosts.run("learner", ["cohort", "submit", job], env).strip()
    hosts.run("learner", ["cohort", "watch", job_id], env)
    await_query(hosts, "cohort_job_running == 0")
    # A rate needs two scrapes that have the job.
    await_query(hosts, "count_over_time((cohort_job_step == 3)[1m:200ms]) > 2")

    queries = [query for query in dashboard_queries() if "cohort_gpu_" not in query]
    assert len(queries) > 40
    fetch = ["curl", "--fail", "--oauth2-bearer", TOKEN]
    # A scrape that takes over 200 ms hides the series until the next, so ask as of a good one.
    good = query_url("max_over_time(timestamp(cohort_job_step == 3)[1m:200ms])")
    (latest,) = json.loads(hosts.run("prometheus", [*fetch, good]))["data"]["result"]
    urls = [query_url(query, time=latest["value"][1]) for query in queries]
    replies = hosts.run("prometheus", [*fetch, "--write-out", "\n", *urls]).splitlines()
    values = {
        query: [series["value"][1] for series in json.loads(reply)["data"]["result"]]
        for query, reply in zip(queries, replies, strict=True)
    }
    assert [query for query, found in values.items() if not found or "NaN" in found] == []
    last = json.loads((job.parent / "out/metrics.jsonl").read_text().splitlines()[-1])
    (reward,) = values['cohort_reward_mean{instance=~"learner:9400"}']
    assert float(reward) == pytest.approx(last["reward"])
    (behind,) = (found for query, found in values.items() if "cohort_policy_version" in query)
    assert [float(versions) for versions in behind] == [0]

    groups = json.loads(hosts.run("prometheus", [*fetch, API + "rules"]))["data"]["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}
    for name in ("learner", "rollout"):
        metrics = hosts.run("prometheus", [*fetch, f"http://{name}:9400/metrics"])
        run_program("promtool", "check", "metrics", input=metrics)
