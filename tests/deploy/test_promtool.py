"""Prometheus's own engine runs the alerts, the dashboard's queries and the autoscaler's."""

import json
from pathlib import Path

from support.deployment import MONITORING, adapter_queries, dashboard_queries, output_of, program


def promtool(*arguments):
    return output_of(program("promtool"), *arguments)


def check_queries(folder, series, expected):
    """`expected` has each query's one value, as its labels and a number."""
    cases = [
        {"expr": query, "eval_time": "10m", "exp_samples": [{"labels": labels, "value": value}]}
        for query, (labels, value) in expected.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": cases}
    (folder / "test.json").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in promtool("test", "rules", folder / "test.json")


def test_the_alerts():
    assert "SUCCESS" in promtool("check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")
    assert "SUCCESS" in promtool("test", "rules", Path(__file__).with_name("alerts.yaml"))


def test_every_panel_shows_a_number_from_the_series_that_we_export(exported, tmp_path):
    series = {}
    for sample in exported:
        labels = sample.labels | {"job": "job", "instance": "instance"}
        selector = ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items())
        series[f"{sample.name}{{{selector}}}"] = f"1+{int(sample.value) + 1}x10"
    # No comparison holds for NaN.
    check_queries(tmp_path, series, {f"group(({query}) > -Inf)": ("{}", 1) for query in dashboard_queries()})


def test_the_autoscalers_metrics(tmp_path):
    pod = 'namespace="default",pod="a"'
    series = {
        f"dspark_slots{{{pod}}}": "32+0x10",
        f"dspark_slots_used{{{pod}}}": "24+0x10",
        f'dspark_rounds_total{{{pod},status="ok"}}': "0+6000x10",
        f'dspark_rounds_total{{{pod},status="shed"}}': "0+120x10",
    }
    values = {"dspark_slots_used_percent": 75, "dspark_shed_rounds_per_second": 2}
    check_queries(
        tmp_path, series, {query: ('{pod="a"}', values[name]) for name, query in adapter_queries().items()}
    )
