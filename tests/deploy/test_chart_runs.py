"""Starts the chart's pods as Kubernetes would, each on a host of its own, and trains on them."""

import base64
import json
import re

import pytest
from support.manifests import pod_templates, render_chart
from support.training import Run

REWARD = "def size(completions, **_):\n    return [len(text) for text in completions]\n"


class Release:
    def __init__(self, values, hosts, image):
        self.hosts, self.image = hosts, image
        self.objects = render_chart(values)
        self.secrets = hosts.folder / "secret"
        self.secrets.mkdir()
        for key, value in self.objects["Secret/team-cohort"]["data"].items():
            (self.secrets / key).write_bytes(base64.b64decode(value))
        self.pods = {}
        for key, template in pod_templates(self.objects).items():
            for index in range(self.objects[key]["spec"]["replicas"]):
                self._schedule(self.objects[key], template, index)
        for name, spec in self.pods.items():
            self._start(name, spec)

    def _schedule(self, owner, template, index):
        name = f"{owner['metadata']['name']}-{index}"
        labels = dict(template["metadata"]["labels"])
        self.hosts.add(name)
        if owner["kind"] == "StatefulSet":
            labels["statefulset.kubernetes.io/pod-name"] = name
            labels["apps.kubernetes.io/pod-index"] = str(index)
            assert (
                self.objects["Service/" + owner["spec"]["serviceName"]]["spec"]["clusterIP"]
                == "None"
            )
            self.hosts.alias(name, f"{name}.{owner['spec']['serviceName']}")
        for o in self.objects.values():
            if o["kind"] == "Service" and o["spec"]["selector"].items() <= labels.items():
                self.hosts.alias(name, o["metadata"]["name"])
        fields = {f"metadata.labels['{key}']": value for key, value in labels.items()}
        fields |= {"metadata.name": name, "status.podIP": self.hosts.addresses[name]}
        self.pods[name] = template["spec"] | {"fields": fields}

    def _start(self, name, spec):
        (container,) = spec["containers"]
        env = {}
        for variable in container["env"]:
            source = variable["valueFrom"]
            if "fieldRef" in source:
                env[variable["name"]] = spec["fields"][source["fieldRef"]["fieldPath"]]
            else:
                env[variable["name"]] = (self.secrets / source["secretKeyRef"]["key"]).read_text()
        words = container["command"] + container["args"]
        words = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words]
        shared = {"data": self.hosts.folder / "data", "access": self.secrets}
        mounts = []
        for mount in container["volumeMounts"]:
            if mount["mountPath"].startswith("/srv/"):
                folder = shared.get(mount["name"], self.hosts.folder / f"{name}-{mount['name']}")
                folder.mkdir(exist_ok=True)
                mounts.append((folder, mount["mountPath"], mount.get("readOnly")))
        self.hosts.start(
            name, words, self.image | env, mounts=mounts, folder=container["workingDir"]
        )

    def await_probes(self):
        for name, spec in self.pods.items():
            for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
                probe = spec["containers"][0][kind]["httpGet"]
                url = f"{probe['scheme']}://{name}:{probe['port']}{probe['path']}"
                # The kubelet checks no certificate, and has no token.
                self.hosts.await_success(name, ["curl", "--fail", "--insecure", url])


@pytest.mark.parametrize("ranks_per_pod", [1, 2], ids=["by flags", "under torchrun"])
def test_the_rendered_command_lines_train_a_job(hosts, image, job_in_data, ranks_per_pod):
    reward = {"grpc": "team-cohort-reward-size:7100", "token_env": "COHORT_REWARD_TOKEN"}
    job = job_in_data(rewards=[reward])
    job.with_name("rewards.py").write_text(REWARD)
    values = {
        "learner": {"replicas": 2, "ranksPerPod": ranks_per_pod, "gpu": False},
        "rollout": {"gpu": False},
        "rewardServers": [{"name": "size", "function": "rewards.py:size"}],
    }
    release = Release(values, hosts, image)
    release.await_probes()

    hosts.add("client")
    token, authority = (release.secrets / "token").read_text(), release.secrets / "ca.crt"
    env = image | {
        "COHORT_TOKEN": token,
        "COHORT_TLS_CA": str(authority),
        "COHORT_SERVER": "team-cohort:7000",
    }
    job_id = hosts.run("client", ["cohort", "submit", job], env).strip()
    hosts.run("client", ["cohort", "watch", job_id], env)

    run = Run(job.with_name("out"))
    assert [line["step"] for line in run.metrics] == [1, 2]
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
    assert [s["reward"] for s in run.completions()] == [len(s["text"]) for s in run.completions()]
    fetch = ["curl", "--fail", "--cacert", authority, "--oauth2-bearer", token]
    page = json.loads(hosts.run("client", [*fetch, "https://team-cohort:9400/report.json"]))
    assert len(page["ranks"]) == 2 * ranks_per_pod
    assert [worker["name"] for worker in page["workers"]] == ["team-cohort-rollout-0"]
    log = hosts.log("team-cohort-rollout-0").splitlines()
    lines = [json.loads(line) for line in log if "[c10d]" not in line]
    assert {line["source"] for line in lines} == {"team-cohort-rollout-0"}
