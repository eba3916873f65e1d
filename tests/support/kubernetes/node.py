"""Does a scheduler's and a kubelet's work: runs the Pods that the controllers make, and reports on them."""

from datetime import UTC, datetime
from functools import cache

from support.kubernetes.pod import Pod

NAMESPACE = "/api/v1/namespaces/default"


class Node:
    def __init__(self, plane, folder, claims):
        """`claims` gives a folder for each PersistentVolumeClaim's name."""
        self.pods = {}  # every one that has run, by name
        self.live = []  # those not being deleted
        self._plane, self._folder, self._claims = plane, folder, claims
        self._reported = {}
        plane.call("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})

    def sync(self):
        """One pass over the Pods."""
        read_secret = cache(self._read_secret)
        self.live = []
        for manifest in self._plane.call("GET", f"{NAMESPACE}/pods")["items"]:
            name = manifest["metadata"]["name"]
            pod = self.pods.get(name) or self._admit(name, manifest)
            if "deletionTimestamp" in manifest["metadata"]:
                if pod.terminate():
                    self._plane.call("DELETE", f"{NAMESPACE}/pods/{name}?gracePeriodSeconds=0")
                continue
            self.live.append(pod)
            if not pod.is_lost:
                pod.update_secrets(read_secret)
                pod.probe()
                self._report(pod)

    def close(self):
        for pod in self.pods.values():
            pod.kill()

    def _admit(self, name, manifest):
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
        self._plane.call("POST", f"{NAMESPACE}/pods/{name}/binding", binding)
        self.pods[name] = Pod(manifest, len(self.pods), self._folder / name, self._claims, self._read_secret)
        return self.pods[name]

    def _read_secret(self, name):
        return self._plane.call("GET", f"{NAMESPACE}/secrets/{name}")["data"]

    def _report(self, pod):
        if self._reported.get(pod.name) == pod.is_ready:
            return
        self._reported[pod.name] = pod.is_ready
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        status = {
            "phase": "Running",
            "podIP": pod.address,
            "podIPs": [{"ip": pod.address}],
            "conditions": [{"type": "Ready", "status": str(pod.is_ready), "lastTransitionTime": now}],
        }
        self._plane.call("PATCH", f"{NAMESPACE}/pods/{pod.name}/status", {"status": status})
