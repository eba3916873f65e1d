"""The chart as helm renders it."""

import json
import subprocess

import pytest
import yaml

from support.deployment import (
    CHART,
    MONITORING,
    adapter_queries,
    dashboard,
    example_engine,
    instructions,
    output_of,
    program,
    read_yaml,
    serve_options,
)

REQUIRED = {"image": "example/dspark:1", "checkpoint": "demo"}
WATCHED = {"podMonitors": True, "alerts": True, "dashboard": True, "labels": {"release": "prometheus"}}


def template(values):
    command = [program("helm"), "template", "drafter", CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(REQUIRED | values), capture_output=True, text=True)


def render(**values):
    """By kind. The engines' PodMonitor is `PodMonitor-engines`."""
    result = template(values)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {each["kind"] + each["metadata"]["name"].removeprefix("drafter"): each for each in objects}


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def container_of(objects):
    [container] = pod_of(objects)["containers"]
    return container


@pytest.fixture(scope="module")
def default():
    return render()


def test_lint():
    values = REQUIRED | {"monitoring": WATCHED, "autoscaling": {"enabled": True}}
    output_of(program("helm"), "lint", "--strict", CHART, "--values", "-", input=json.dumps(values))


def test_by_default_only_listed_keys_and_labelled_pods_can_draft(default):
    assert set(default) == {"Deployment", "Service", "NetworkPolicy", "PodDisruptionBudget"}
    options = serve_options(container_of(default)["args"])
    assert options["key"]
    assert options["allow"]
    assert not options["insecure"]
    secrets = [volume["secret"] for volume in pod_of(default)["volumes"] if "secret" in volume]
    assert [each["secretName"] for each in secrets] == ["drafter-server-key", "drafter-allowed-keys"]
    assert not any(each.get("optional") for each in secrets)
    assert default["Service"]["spec"]["clusterIP"] == "None"
    [drafting, metrics] = default["NetworkPolicy"]["spec"]["ingress"]
    assert drafting["from"] == [{"podSelector": {"matchLabels": {"dspark-pool": "drafter"}}}]
    assert example_engine()["metadata"]["labels"]["dspark-pool"] == "drafter"
    assert [rule["ports"][0]["port"] for rule in (drafting, metrics)] == [5599, 9599]


def test_no_scrapers_means_nobody_and_not_everybody():
    other = {"namespaceSelector": {"matchLabels": {"team": "a"}}}
    [rule] = render(networkPolicy={"scrapers": [], "engines": [other]})["NetworkPolicy"]["spec"]["ingress"]
    assert (rule["ports"][0]["port"], rule["from"][1:]) == (5599, [other])


def test_without_keys_only_when_asked():
    objects = render(keys={"insecure": True})
    options = serve_options(container_of(objects)["args"])
    assert (options["insecure"], options["key"]) == (True, None)
    assert not any("secret" in volume for volume in pod_of(objects)["volumes"])


def test_a_replica_asks_for_a_card_and_cannot_fall_back_on_the_cpu(default):
    container = container_of(default)
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1, "memory": "16Gi"}
    assert list(serve_options(container["args"])["device"]) == ["cuda"]
    assert container_of(render(device="cpu"))["resources"]["limits"] == {"memory": "16Gi"}
    sliced = render(gpuResource="nvidia.com/mig-2g.20gb", resources=None)
    assert container_of(sliced)["resources"] == {"limits": {"nvidia.com/mig-2g.20gb": 1}}


def test_the_pod_has_the_images_user_and_volume(default):
    image, user = dict(instructions()), pod_of(default)["securityContext"]
    assert image["USER"] == f"{user['runAsUser']}:{user['runAsGroup']}"
    assert {"name": "cache", "mountPath": image["VOLUME"]} in container_of(default)["volumeMounts"]


def test_kubernetes_outwaits_the_load_and_the_drain():
    objects = render(loadSeconds=7200, graceSeconds=100)
    probe = container_of(objects)["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 7200
    assert objects["Deployment"]["spec"]["progressDeadlineSeconds"] > 7200
    assert pod_of(objects)["terminationGracePeriodSeconds"] > 100
    assert serve_options(container_of(objects)["args"])["grace"] == 100


def test_values_arrive_as_they_were_given():
    claim = {"persistentVolumeClaim": {"claimName": "weights"}}
    placing = {
        "nodeSelector": {"card": "3090"},
        "tolerations": [{"operator": "Exists"}],
        "runtimeClassName": "a",
    }
    objects = render(
        checkpoint='/models/a: "b" #c',
        extraArgs=["--max-model-len", "1048576"],
        volumes={"models": claim, "cache": claim},
        podLabels={"team": "a", "app.kubernetes.io/name": "other"},
        ipv6=True,
        **placing,
    )
    options = serve_options(container_of(objects)["args"])
    assert (options["checkpoint"], options["max_model_len"]) == ('/models/a: "b" #c', 1048576)
    assert (list(options["bind"]), options["metrics"]) == (["tcp://[::]:5599"], "[::]:9599")
    assert placing.items() <= pod_of(objects).items()
    assert {"name": "cache", **claim} in pod_of(objects)["volumes"]
    untouched = {"persistentVolumeClaim": {"claimName": "weights", "readOnly": True}}
    assert {"name": "models", **untouched} in pod_of(objects)["volumes"]
    labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert (objects["Service"]["spec"]["selector"] | {"team": "a"}).items() <= labels.items()


def test_monitoring_ships_the_same_rules_and_dashboard(default):
    objects = render(monitoring=WATCHED)
    assert objects["PrometheusRule"]["spec"] == read_yaml(MONITORING / "alerts.yaml")
    assert json.loads(objects["ConfigMap-dashboard"]["data"]["dspark.json"]) == dashboard()
    pods = {"PodMonitor": default["Deployment"]["spec"]["template"], "PodMonitor-engines": example_engine()}
    for name, pod in pods.items():
        monitor = objects[name]
        assert monitor["metadata"]["labels"]["release"] == "prometheus"
        assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        ports = [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in ports


def test_the_autoscaler_owns_the_count_and_reads_what_the_adapter_serves():
    objects = render(autoscaling={"enabled": True})
    assert "replicas" not in objects["Deployment"]["spec"]
    metrics = objects["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert {each["pods"]["metric"]["name"] for each in metrics} == set(adapter_queries())


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": ""}, "set image"),
        ({"checkpoint": ""}, "set checkpoint"),
        ({"checkpoint": "/models/drafter"}, "volumes.models"),
        ({"keys": {"insecure": True}, "networkPolicy": {"enabled": False}}, "needs networkPolicy"),
        ({"keys": {"insecure": "false"}}, "insecure"),
        ({"networkPolicy": {"enabled": None}}, "enabled"),
        ({"replica": 3}, "replica"),
        ({"device": "cuda:0,cuda:1"}, "device"),
    ],
)
def test_bad_values_are_refused_by_name(values, cause):
    result = template(values)
    assert result.returncode == 1
    assert cause in result.stderr
