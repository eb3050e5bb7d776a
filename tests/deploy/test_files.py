"""The deployment files, checked by the tools that read them, with nothing started."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from kubernetes_validate import validate
from support.manifests import CHART, DEPLOY, pod_templates, render_chart, render_compose
from support.paths import ROOT
from support.programs import program, run_program

EVERYTHING = {
    "image": {
        "repository": "example.com/cohort",
        "tag": 20270102,
        "pullSecrets": [{"name": "a"}, "b"],
    },
    "learner": {"replicas": 2, "ranksPerPod": 4, "resources": {"limits": {"memory": "64Gi"}}},
    "rollout": {
        "replicas": 6,
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "extraVolumes": [{"name": "own", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "own", "mountPath": "/own"}],
    },
    "runtimeClassName": "nvidia",
    "podAnnotations": {"k8s.v1.cni.cncf.io/networks": "rdma"},
    "rewardServers": [
        {"name": "judge", "function": "a b.py:f", "replicas": 0, "extraArgs": ["--processes=2"]},
        {"name": "a-longer-name-1", "function": "module:f", "image": "example.com/judge:1"},
    ],
    "data": {"existingClaim": "jobs"},
    "state": {"storageClass": "fast"},
    "models": {"existingClaim": "hub"},
    "access": {"existingSecret": "own"},
    "env": [
        {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}},
        {"name": "NCCL_BUFFSIZE", "value": 8388608},
    ],
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}


@pytest.fixture(scope="module")
def everything():
    return render_chart(EVERYTHING)


def selects(selector, labels):
    return selector.items() <= labels.items()


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_passes_lint_and_the_kubernetes_schemas(values):
    run_program("helm", "lint", "--strict", CHART, "-f", "-", input=json.dumps(values))
    objects = render_chart(values, release="r" * 53)
    assert {"StatefulSet", "Deployment", "NetworkPolicy"} <= {o["kind"] for o in objects.values()}
    for o in objects.values():
        assert len(o["metadata"]["name"]) <= 63
        if o["kind"] != "ServiceMonitor":  # Its schema comes with the Prometheus Operator.
            validate(o, "1.28", strict=True)


@pytest.mark.parametrize("setting", ["learner.replica=2", "learner.replicas=0", "workers=2"])
def test_the_chart_refuses_a_wrong_value_by_name(setting):
    command = [program("helm"), "template", CHART, "--set", setting]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert re.split("[.=]", setting)[-2] in result.stderr


def test_a_pod_gets_the_users_values_as_they_were_typed(everything):
    pod = pod_templates(everything)["Deployment/team-cohort-rollout"]
    (container,) = pod["spec"]["containers"]
    assert container["image"] == "example.com/cohort:20270102"
    assert {"name": "NCCL_BUFFSIZE", "value": "8388608"} in container["env"]
    assert pod["spec"]["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    assert (pod["spec"]["volumes"][-1]["name"], container["volumeMounts"][-1]["name"]) == (
        "own",
        "own",
    )
    assert pod["spec"]["runtimeClassName"] == "nvidia"
    assert pod["metadata"]["annotations"] == EVERYTHING["podAnnotations"]
    with pytest.raises(AssertionError, match="tag"):
        render_chart({"image": {"tag": 1.10}})


def test_pods_ask_for_their_gpus_and_keep_the_users_limits(everything):
    limits = {
        name: pod["spec"]["containers"][0]["resources"].get("limits")
        for name, pod in pod_templates(everything).items()
    }
    assert limits["StatefulSet/team-cohort-learner"] == {"nvidia.com/gpu": 4, "memory": "64Gi"}
    assert limits["Deployment/team-cohort-rollout"] == {"nvidia.com/gpu": 1}
    assert limits["Deployment/team-cohort-reward-judge"] is None
    assert everything["Deployment/team-cohort-reward-judge"]["spec"]["replicas"] == 0


def test_a_reward_server_cannot_read_the_services_token(everything):
    pod = pod_templates(everything)["Deployment/team-cohort-reward-judge"]["spec"]
    assert not any("secret" in volume for volume in pod["volumes"])
    variables = pod["containers"][0]["env"]
    secrets = [one["valueFrom"]["secretKeyRef"] for one in variables if "value" not in one]
    assert [secret["key"] for secret in secrets if secret["name"] == "own"] == ["reward-token"]


def test_prometheus_scrapes_each_pod_once(everything):
    monitor = everything["ServiceMonitor/team-cohort"]["spec"]
    ports = {endpoint["port"] for endpoint in monitor["endpoints"]}
    scraped = [
        o
        for o in everything.values()
        if o["kind"] == "Service"
        and selects(monitor["selector"]["matchLabels"], o["metadata"]["labels"])
        and ports & {port["name"] for port in o["spec"]["ports"]}
    ]
    assert {o["metadata"]["labels"][monitor["jobLabel"]] for o in scraped} == {"cohort"}
    for name, pod in pod_templates(everything).items():
        labels = pod["metadata"]["labels"] | {
            "statefulset.kubernetes.io/pod-name": name.split("/")[1] + "-0"
        }
        assert sum(selects(o["spec"]["selector"], labels) for o in scraped) == 1


def test_empty_lists_of_peers_admit_only_the_releases_own_pods():
    objects = render_chart({"networkPolicy": {"clients": [], "monitoring": []}})
    policy = objects["NetworkPolicy/team-cohort-ingress"]["spec"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    for pod in pod_templates(objects).values():
        assert selects(policy["podSelector"]["matchLabels"], pod["metadata"]["labels"])


def test_the_manual_scales_through_helm_which_changes_nothing_else():
    """Helm 4 applies on the server, where a field that kubectl has set is a conflict."""
    manual = (ROOT / "docs/deployment.md").read_text()
    assert not re.search("^kubectl scale", manual, re.MULTILINE)
    count = int(re.search(r"helm upgrade .*--reuse-values --set rollout.replicas=(\d+)", manual)[1])
    values = {"access": {"existingSecret": "own"}}
    before, after = render_chart(values), render_chart(values | {"rollout": {"replicas": count}})
    assert before != after
    before["Deployment/team-cohort-rollout"]["spec"]["replicas"] = count
    assert before == after


def test_the_chart_has_the_projects_version():
    version = re.search(r"project\(cohort VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_compose_publishes_on_loopback_and_mounts_what_exists(tmp_path):
    services = render_compose(COHORT_TOKEN="secret", COHORT_DATA=str(tmp_path))["services"]
    assert set(services) == {"learner", "rollout", "prometheus", "grafana"}
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    for service in services.values():
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
    # A service without `image` gets a tag of its own.
    tags = [service.get("image", name) for name, service in services.items() if "build" in service]
    assert len(set(tags)) == len(tags) == 2
    build = services["learner"]["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()


def test_the_shell_scripts_pass_shellcheck():
    patterns = ["tools/*.sh", "deploy/**/*.sh", "deploy/**/*.sbatch"]
    run_program("shellcheck", *[path for pattern in patterns for path in ROOT.glob(pattern)])


def test_promtool_accepts_the_scrape_config():
    run_program(
        "promtool", "check", "config", "--syntax-only", DEPLOY / "prometheus/prometheus.yml"
    )


def test_each_alert_fires_in_the_rule_tests():
    cases = Path(__file__).with_name("rules_test.yml")
    run_program("promtool", "test", "rules", cases)
    alerts = re.findall(r"- alert: (\w+)", (DEPLOY / "prometheus/rules.yml").read_text())
    assert set(alerts) == set(re.findall(r'labels: .\{alertname="(\w+)"', cases.read_text()))
