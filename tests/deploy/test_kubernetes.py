"""The chart in a real control plane, while SmolLM2 generates through the Service's name.

The tests are the chapters of one run, in order.
"""

import json
import shutil
import socket
import threading
import urllib.error
from collections import Counter
from contextlib import closing, suppress

import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from safetensors import safe_open
from safetensors.torch import save_file

from dspark.client import Client
from dspark.engines.transformers import Engine
from support.commands import run
from support.deployment import CHART, CHECKOUT, DEPLOY, example_engine, speculator_options
from support.kubernetes.control_plane import PATIENCE, ControlPlane
from support.kubernetes.node import NAMESPACE, Node
from support.sidecar import wait_until
from support.targets import SMOLLM

ENDPOINT = speculator_options(example_engine()["spec"]["containers"][0]["args"])["endpoint"]
DEADLINE = 10.0  # seconds; only a lost replica misses it, even on a busy machine
PROMPTS = [f"Count from {first} to 99." for first in (1, 20, 40, 60)]
TOKENS = 32
VALUES = {
    "image": "unused",
    "checkpoint": "/models/old",
    "device": "cpu",
    "slots": 4,
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}, {"name": "OMP_NUM_THREADS", "value": "1"}],
    "volumes": {name: {"persistentVolumeClaim": {"claimName": name}} for name in ("models", "cache")},
    "rollout": {"minReadySeconds": 3},  # this cluster's DNS caches nothing
}


class Traffic:
    """Answers the prompts over and over, in a thread."""

    def __init__(self, client):
        self.answers, self.statuses = [], Counter()
        self._client, self._is_stopping = client, False
        client.wait_ready(PATIENCE)
        self._engine = Engine.load(SMOLLM, client=client, batch_size=len(PROMPTS))
        plain = Engine(self._engine.model, self._engine.tokenizer)
        self.expected = [each.token_ids for each in plain.generate(PROMPTS, max_new_tokens=TOKENS)]
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def close(self):
        self._is_stopping = True
        self.thread.join(PATIENCE)
        self._client.close()

    def _run(self):
        # One long queue, so that a finished request is replaced at once.
        for token in self._engine.stream(PROMPTS * 2000, max_new_tokens=TOKENS):
            self.statuses = Counter({str(status): count for status, count in self._client.counts.items()})
            if token.completion:
                self.answers.append((token.prompt_index % len(PROMPTS), token.completion))
            if self._is_stopping:
                return


class Cluster:
    def __init__(self, folder, plane, node):
        self.folder, self.plane, self.node = folder, plane, node
        self.traffic = None

    def helm(self, verb, **values):
        self.plane.run("helm", verb, "drafter", CHART, "--values", "-", input=json.dumps(VALUES | values))

    def put_secret(self, name, *files):
        sources = [f"--from-file={self.folder / file}" for file in files]
        text = self.plane.run(
            "kubectl", "create", "secret", "generic", name, *sources, "--dry-run=client", "-oyaml"
        )
        self.plane.run("kubectl", "apply", "--filename", "-", input=text)

    def client(self, name):
        keys = {"server_key": self.folder / "server.key", "client_key": self.folder / f"{name}.key_secret"}
        return Client(ENDPOINT, DEADLINE, **keys)

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        self.plane.call("POST", f"{NAMESPACE}/pods/{pod.name}/eviction", eviction)

    def wait(self, condition):
        """The node works only in here."""

        def is_met():
            self.node.sync()
            assert self.traffic is None or self.traffic.thread.is_alive()
            return condition()

        return wait_until(is_met, PATIENCE, pause=0.3)

    def wait_for_rollout(self, replicas):
        def is_done():
            deployment = self.plane.call("GET", "/apis/apps/v1/namespaces/default/deployments/drafter")
            status = deployment["status"]
            counts = {status.get(name) for name in ("replicas", "updatedReplicas", "readyReplicas")}
            counts.add(sum(pod.is_ready for pod in self.node.live))
            counts.add(sum(pod.process.poll() is None for pod in self.node.pods.values()))
            return status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == {
                replicas
            }

        self.wait(is_done)

    def wait_until_all_draft(self):
        self.wait(lambda: all(pod.metric("dspark_rounds_total", status="ok") for pod in self.node.live))

    def check_answers(self):
        """Waits for a new answer to every prompt, and checks all so far. Returns all rounds, by status."""
        traffic, before = self.traffic, len(self.traffic.answers)
        self.wait(lambda: len({prompt for prompt, _ in traffic.answers[before:]}) == len(PROMPTS))
        answers, statuses = list(traffic.answers), +traffic.statuses
        assert [each.token_ids for _, each in answers] == [traffic.expected[prompt] for prompt, _ in answers]
        accepted = sum(each.accepted for _, each in answers[before:])
        assert accepted > 0
        print(f"{len(answers)} answers equal plain decoding's; rounds so far: {dict(statuses)}")
        return statuses


def write_claims(folder):
    """The bundled drafter and a copy with other weights, and a cache that has their target."""
    old = shutil.copytree(CHECKOUT / "drafter/bundled", folder / "models/old")
    new = shutil.copytree(old, folder / "models/new")
    with safe_open(old / "model.safetensors", "pt") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    changed = {name: tensor * 1.05 for name, tensor in tensors.items() if name.endswith("norm.weight")}
    save_file(tensors | changed, new / "model.safetensors", metadata)
    (folder / "cache/huggingface").mkdir(parents=True)
    (folder / "cache/huggingface/hub").symlink_to(HF_HUB_CACHE)
    return {"models": folder / "models", "cache": folder / "cache"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with closing(ControlPlane(folder)) as plane, closing(Node(plane, folder, write_claims(folder))) as node:
        cluster = Cluster(folder, plane, node)
        plane.run("kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        for name in ("server", "engine", "newcomer"):
            assert run("keygen", folder / name).exit_code == 0
        cluster.put_secret("drafter-server-key", "server.key_secret")
        cluster.put_secret("drafter-allowed-keys", "engine.key")
        cluster.helm("install")
        cluster.wait_for_rollout(1)
        with closing(Traffic(cluster.client("engine"))) as cluster.traffic:
            yield cluster


def test_the_api_server_takes_the_other_manifests(cluster):
    values = {
        "image": "unused",
        "checkpoint": "demo",
        "autoscaling": {"enabled": True},
        "monitoring": {"dashboard": True},
    }
    chart = cluster.plane.run("helm", "template", "other", CHART, "--values", "-", input=json.dumps(values))
    apply = ("kubectl", "apply", "--dry-run=server", "--validate=strict", "--filename")
    assert "horizontalpodautoscaler" in cluster.plane.run(*apply, "-", input=chart)
    assert "deployment.apps/vllm" in cluster.plane.run(*apply, DEPLOY / "vllm.yaml")


def test_one_replica_drafts_and_logs_json(cluster):
    assert set(cluster.check_answers()) == {"ok"}
    [pod] = cluster.node.live
    assert any("ready on" in json.loads(line)["message"] for line in pod.log().splitlines())


def test_a_key_works_once_it_is_in_the_secret(cluster):
    [pod] = cluster.node.live

    def is_answered():
        with cluster.client("newcomer") as client, suppress(TimeoutError):
            return client.wait_ready(1)

    cluster.wait(lambda: is_answered() or "not allowed" in pod.log())
    assert not is_answered()
    cluster.put_secret("drafter-allowed-keys", "engine.key", "newcomer.key")
    cluster.wait(is_answered)
    assert cluster.node.live == [pod]


def test_new_replicas_get_requests(cluster):
    cluster.helm("upgrade", replicas=3)
    cluster.wait_for_rollout(3)
    cluster.wait_until_all_draft()
    assert set(cluster.check_answers()) == {"ok"}


def test_a_rollout_to_new_weights_costs_no_round_its_drafts(cluster):
    old = list(cluster.node.live)
    [old_weights] = {pod.identity() for pod in old}
    cluster.helm("upgrade", replicas=3, checkpoint="/models/new")
    cluster.wait_for_rollout(3)
    cluster.wait_until_all_draft()
    [new_weights] = {pod.identity() for pod in cluster.node.live}
    assert new_weights != old_weights
    print("requests held at each SIGTERM:", [pod.requests_at_sigterm for pod in old])
    assert any(pod.requests_at_sigterm for pod in old)
    assert [pod.process.returncode for pod in old] == [0, 0, 0]
    assert set(cluster.check_answers()) == {"ok"}  # so none was `partial`: windows moved whole


def test_a_lost_pod_costs_only_drafts_and_is_replaced(cluster):
    [lost, *_] = cluster.wait(lambda: [pod for pod in cluster.node.live if pod.metric("dspark_slots_used")])
    lost.lose()
    # Kubernetes has yet to notice, so the name still lists it.
    cluster.wait(lambda: cluster.traffic.statuses["timeout"])
    after_loss = cluster.check_answers()
    assert lost.address in socket.gethostbyname_ex("drafter")[2]
    assert after_loss.total() - after_loss["ok"] <= len(PROMPTS)

    cluster.plane.call("DELETE", f"{NAMESPACE}/pods/{lost.name}")
    cluster.wait(lambda: len(cluster.node.live) == 3 and lost not in cluster.node.live)
    budget = "/apis/policy/v1/namespaces/default/poddisruptionbudgets/drafter"
    wait_until(lambda: cluster.plane.call("GET", budget)["status"]["currentHealthy"] == 2, PATIENCE, 0.1)
    with pytest.raises(urllib.error.HTTPError, match="Too Many Requests"):  # the disruption budget is spent
        cluster.evict(next(pod for pod in cluster.node.live if pod.is_ready))
    cluster.wait_for_rollout(3)
    cluster.wait_until_all_draft()
    assert set(cluster.check_answers() - after_loss) == {"ok"}
