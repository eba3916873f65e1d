"""Reads the files in deploy/, and runs the programs that `make test-deploy` and `test-kubernetes` install."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import typer
import yaml

from dspark.tools.cli import app

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"
CHART = DEPLOY / "chart"
MONITORING = CHART / "monitoring"


def program(name):
    return str(Path(os.environ["DSPARK_DEPLOY_TOOLS"], name))


def output_of(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1800, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def instructions(containerfile="Containerfile"):
    """Each as its keyword and the rest."""
    lines = (DEPLOY / containerfile).read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split(None, 1)) for line in lines if line.strip() and not line.startswith("#")]


def image_variables():
    words = [word for keyword, rest in instructions() if keyword == "ENV" for word in shlex.split(rest)]
    return dict(word.split("=", 1) for word in words)


def serve_options(arguments):
    """What `dspark` makes of a container's arguments. It raises for any that it doesn't know."""
    name, *rest = arguments
    assert name == "serve"
    group = typer.main.get_command(app)
    command = group.get_command(group.make_context("dspark", [name]), name)
    return command.make_context(name, rest).params


def speculator_options(arguments):
    config = json.loads(arguments[arguments.index("--speculative-config") + 1])
    assert config["method"] == "dspark_sidecar"
    return config["speculator_options"]


def example_engine():
    """The Pod template of deploy/vllm.yaml."""
    return read_yaml(DEPLOY / "vllm.yaml")["spec"]["template"]


def alert_rules():
    return [rule for group in read_yaml(MONITORING / "alerts.yaml")["groups"] for rule in group["rules"]]


def dashboard():
    return json.loads((MONITORING / "dashboard.json").read_text())


def dashboard_queries():
    """As Grafana would send them, with every job chosen."""
    queries = [target["expr"] for panel in dashboard()["panels"] for target in panel.get("targets", ())]
    for name, value in {"$__rate_interval": "5m", "$pool": ".+", "$engines": ".+"}.items():
        queries = [query.replace(name, value) for query in queries]
    return queries


def adapter_queries():
    """By the name that the autoscaler asks for, as prometheus-adapter would send them."""
    rules = read_yaml(MONITORING / "adapter.yaml")["rules"]["custom"]
    return {
        rule["name"]["as"]: rule["metricsQuery"]
        .replace("<<.GroupBy>>", "pod")
        .replace("<<.LabelMatchers>>", 'namespace="default"')
        for rule in rules
    }
