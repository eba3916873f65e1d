"""A Pod's one container as a sandboxed process, with its spec's arguments, user, volumes and probes."""

import base64
import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path
from time import monotonic

from huggingface_hub.constants import HF_HUB_CACHE
from prometheus_client.parser import text_string_to_metric_families

from support.deployment import CHECKOUT, image_variables, output_of, program

_GATEWAY = "10.244.0.1"
_SYSTEM = ("/bin", "/etc", "/lib", "/lib64", "/sys", "/usr")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Pod:
    """It has a network and processes of its own, and is process 1 there, as in a container."""

    def __init__(self, manifest, number, folder, claims, read_secret):
        self.name, self._spec = manifest["metadata"]["name"], manifest["spec"]
        [self._container] = self._spec["containers"]
        self.address, self._link = f"10.244.0.{number + 2}", f"pod{number}"
        self.is_ready = self.is_lost = False
        self.requests_at_sigterm = None
        self._folder = folder
        self._has_started, self._kill_at = False, None
        self._probed_at, self._failures, self._secrets = {}, {}, {}
        self._volumes = {volume["name"]: self._make(volume, claims) for volume in self._spec["volumes"]}
        self.update_secrets(read_secret)
        self._start()

    def log(self):
        return (self._folder / "log").read_text()

    def metric(self, name, **labels):
        return sum(sample.value for sample in self._samples(name) if labels.items() <= sample.labels.items())

    def identity(self):
        [info] = self._samples("dspark_drafter_info")
        return info.labels["identity"]

    def update_secrets(self, read_secret):
        """As a kubelet does it: each file is a link into `..data`, which is swapped in one step."""
        for volume in self._spec["volumes"]:
            if not (source := volume.get("secret")):
                continue
            data, folder = read_secret(source["secretName"]), self._volumes[volume["name"]]
            if items := source.get("items"):
                data = {item["path"]: data[item["key"]] for item in items}
            if data == (before := self._secrets.get(folder, {})):
                continue
            version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
            for name, text in data.items():
                (version / name).touch(source["defaultMode"])
                (version / name).write_bytes(base64.b64decode(text))
            (folder / "..data_tmp").symlink_to(version.name)
            (folder / "..data_tmp").replace(folder / "..data")
            for name in data.keys() - before.keys():
                (folder / name).symlink_to(f"..data/{name}")
            for name in before.keys() - data.keys():
                (folder / name).unlink()
            self._secrets[folder] = data

    def probe(self):
        """Runs the probes that are due. Whatever would restart a real container is an error here."""
        assert self.process.poll() is None, f"{self.name} exited:\n{self.log()}"
        if not self._has_started:
            self._has_started = self._passes("startupProbe") is True
            assert not self._has_failed("startupProbe"), f"{self.name} never started:\n{self.log()}"
            return
        self._passes("livenessProbe")
        assert not self._has_failed("livenessProbe"), f"{self.name} is not alive:\n{self.log()}"
        if self._passes("readinessProbe"):
            self.is_ready = True
        elif self._has_failed("readinessProbe"):
            self.is_ready = False

    def terminate(self):
        """Call it until it returns true."""
        if self._kill_at is None and self.process.poll() is None:
            self.requests_at_sigterm = self.metric("dspark_slots_used") if self._has_started else 0
            self._kill_at = monotonic() + self._spec["terminationGracePeriodSeconds"]
            os.kill(self._pid, signal.SIGTERM)
        elif self._kill_at and monotonic() > self._kill_at:
            self.kill()
        return self.process.poll() is not None

    def lose(self):
        """As when its node loses power: no signal, and no packet to end its connections."""
        self.is_lost = True
        output_of("ip", "link", "set", self._link, "down")
        self.kill()

    def kill(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self.process.wait()

    def _make(self, volume, claims):
        if claim := volume.get("persistentVolumeClaim"):
            return claims[claim["claimName"]]
        assert "emptyDir" in volume or "secret" in volume
        (folder := self._folder / volume["name"]).mkdir(parents=True)
        return folder

    def _start(self):
        user = self._spec["securityContext"]
        sandbox = ["--unshare-all", "--as-pid-1", "--cap-drop", "ALL", "--dev", "/dev", "--proc", "/proc"]
        sandbox += ["--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--chdir", "/"]
        for mount in self._container["volumeMounts"]:
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            sandbox += [kind, self._volumes[mount["name"]], mount["mountPath"]]
        # In place of the image: this environment, with the image's variables.
        search_path = os.environ.get("PYTHONPATH", "")
        borrowed = (
            sys.base_prefix,
            sys.prefix,
            CHECKOUT,
            HF_HUB_CACHE,
            *filter(None, search_path.split(":")),
        )
        for path in (*_SYSTEM, *borrowed):
            sandbox += ["--ro-bind-try", path, path]
        if self._container["securityContext"]["readOnlyRootFilesystem"]:
            sandbox += ["--remount-ro", "/"]
        variables = image_variables() | {"PATH": "/usr/bin:/bin", "PYTHONPATH": search_path}
        variables |= {each["name"]: each["value"] for each in self._container.get("env", ())}
        command = [sys.executable, "-m", "dspark.tools", *self._container["args"]]

        ours, theirs = os.pipe()
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [program("bwrap"), *map(str, sandbox), "--info-fd", str(theirs), *command],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs],
            )
        os.close(theirs)
        with open(ours) as info:
            self._pid = json.loads(info.read() or "{}").get("child-pid")
        assert self._pid, self.log()
        self._connect()

    def _connect(self):
        outside = f"""link add {self._link} type veth peer name eth0 netns {self._pid}
            address add {_GATEWAY} peer {self.address} dev {self._link}
            link set {self._link} up"""
        inside = f"address add {self.address} peer {_GATEWAY} dev eth0\nlink set eth0 up"
        output_of("ip", "-batch", "-", input=outside)
        output_of("nsenter", "--target", self._pid, "--net", "ip", "-batch", "-", input=inside)

    def _passes(self, kind):
        """None if it is not due."""
        probe = self._container[kind]
        if kind in self._probed_at and monotonic() < self._probed_at[kind] + probe["periodSeconds"]:
            return None
        self._probed_at[kind] = monotonic()
        try:
            self._get(probe["httpGet"]["path"], probe["httpGet"]["port"], probe["timeoutSeconds"])
        except OSError:
            self._failures[kind] = self._failures.get(kind, 0) + 1
            return False
        self._failures[kind] = 0
        return True

    def _has_failed(self, kind):
        return self._failures.get(kind, 0) >= self._container[kind]["failureThreshold"]

    def _samples(self, name):
        families = text_string_to_metric_families(self._get("/metrics", "metrics", 60))
        return [sample for family in families for sample in family.samples if sample.name == name]

    def _get(self, path, port_name, timeout):
        [port] = [each["containerPort"] for each in self._container["ports"] if each["name"] == port_name]
        with _DIRECT.open(f"http://{self.address}:{port}{path}", timeout=timeout) as reply:
            return reply.read().decode()
