"""What can be checked of deploy/ with no other program."""

import re
import shlex
import tomllib

import pytest

from dspark.engines.vllm.setup import Options
from support.deployment import (
    CHART,
    CHECKOUT,
    DEPLOY,
    MONITORING,
    adapter_queries,
    alert_rules,
    dashboard,
    dashboard_queries,
    example_engine,
    read_yaml,
    serve_options,
    speculator_options,
)

TARGET_LABELS = {"job", "instance", "namespace", "pod"}  # Prometheus adds these
WORDS = {"and", "or", "unless", "offset", "group_left"}


def faults_of(query, samples):
    """Each metric, label or label's value in the query that no sample has."""
    faults, labels_seen = [], set(TARGET_LABELS)
    grouping = r"\b(?:by|on) \(([^)]*)\)"
    selectors = re.sub(rf"{grouping}|\[\w+\]|\w+(?=\()|\b(?:sum|count|group)\b", " ", query)
    for name, matchers in re.findall(r"\b([a-z]\w*)(?:\{([^}]*)\})?", selectors):
        series = [sample.labels for sample in samples if sample.name == name]
        if not series and name not in WORDS:
            faults.append(name)
        labels_seen.update(*series)
        for label, values in re.findall(r'(\w+)[=!~]+"([^"]*)"', matchers):
            known = {each.get(label) for each in series}
            faults += [
                value for value in values.split("|") if label not in TARGET_LABELS and value not in known
            ]
    used = {label for labels in re.findall(grouping, query) for label in labels.split(", ")}
    return faults + sorted(used - labels_seen)


def test_every_query_names_metrics_and_labels_that_we_export(exported):
    variables = [each["query"] for each in dashboard()["templating"]["list"] if each["type"] == "query"]
    adapter = read_yaml(MONITORING / "adapter.yaml")["rules"]["custom"]
    queries = [
        *dashboard_queries(),
        *(re.fullmatch(r"label_values\((\w+), job\)", query)[1] for query in variables),
        *(rule["expr"] for rule in alert_rules()),
        *adapter_queries().values(),
        *(rule["seriesQuery"] for rule in adapter),
    ]
    assert len(queries) > 30
    assert all("dspark_" in query for query in queries)
    assert {query: faults for query in queries if (faults := faults_of(query, exported))} == {}


@pytest.mark.parametrize(
    ("query", "fault"),
    [
        ("sum(rate(dspark_rounds[5m]))", "dspark_rounds"),
        ("dspark_slots / up_time", "up_time"),
        ('dspark_rounds_total{status=~"ok|timeout"}', "timeout"),
        ('dspark_slots{status="ok"}', "ok"),
        ("sum by (job, source) (dspark_rounds_total)", "source"),
    ],
)
def test_that_check_finds_a_wrong_name(exported, query, fault):
    assert faults_of(query, exported) == [fault]


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    tests = read_yaml(CHECKOUT / "tests/deploy/alerts.yaml")["tests"]
    cases = {(each["alertname"], "exp_alerts" in each) for test in tests for each in test["alert_rule_test"]}
    assert cases == {(rule["alert"], fires) for rule in alert_rules() for fires in (True, False)}


def test_the_chart_has_the_projects_version():
    chart = read_yaml(CHART / "Chart.yaml")
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert (chart["version"], chart["appVersion"]) == (version, version)


def test_the_plugin_takes_the_examples_options():
    [container] = example_engine()["spec"]["containers"]
    options = Options.parse(speculator_options(container["args"]))
    assert {"name": "dspark-metrics", "containerPort": int(options.metrics.split(":")[1])} in container[
        "ports"
    ]


def test_the_systemd_unit_sets_real_options_and_stays_on_this_host(monkeypatch):
    unit = re.findall(r"^(\w+)=(.*)", (DEPLOY / "dspark.service").read_text(), re.MULTILINE)
    words = [word for key, value in unit if key == "Environment" for word in shlex.split(value)]
    variables = dict(word.split("=") for word in words if word.startswith("DSPARK_"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    options = serve_options(shlex.split(dict(unit)["ExecStart"])[1:])
    for name, value in variables.items():
        assert value in options[name.removeprefix("DSPARK_").lower()]
    assert not options["bind"]
