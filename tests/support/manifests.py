"""Renders the Helm chart and the Compose file with their own tools."""

import json
import os

import yaml

from support.paths import ROOT
from support.programs import run_program

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/cohort"


def render_chart(values, release="team"):
    """Returns the chart's objects by "Kind/name"."""
    text = run_program("helm", "template", release, CHART, "-f", "-", input=json.dumps(values))
    return {f"{o['kind']}/{o['metadata']['name']}": o for o in yaml.safe_load_all(text) if o}


def pod_templates(objects):
    return {
        name: o["spec"]["template"]
        for name, o in objects.items()
        if "template" in o.get("spec", {})
    }


def render_compose(**variables):
    arguments = ["-f", DEPLOY / "compose.yaml", "config", "--format", "json"]
    return json.loads(run_program("docker-compose", *arguments, env=os.environ | variables))
