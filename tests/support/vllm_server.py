"""The real `vllm serve` command on loopback, in vLLM's own environment."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families

from support.sidecar import wait_until
from support.vllm_cpu import ENGINE_ARGUMENTS
from support.vllm_process import PATIENCE, environment_for, release_folder

_open = build_opener(ProxyHandler({})).open


class VllmServer:
    """Keywords become flags. Each of vLLM's processes finds the CPU stand-ins by an entry point."""

    def __init__(self, model, *, release="0.36", **arguments):
        self._folder = tempfile.TemporaryDirectory(prefix="vllm")
        folder = Path(self._folder.name)
        (about := folder / "vllm_cpu-0.dist-info").mkdir()
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-cpu\nVersion: 0\n")
        (about / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu = support.vllm_cpu:prepare\n")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [os.environ["DSPARK_VLLM_PYTHON"], release_folder(release) / "bin" / "vllm", "serve", model]
        for name, value in (ENGINE_ARGUMENTS | {"host": "127.0.0.1", "port": port} | arguments).items():
            command.append("--" + name.replace("_", "-"))
            if value is not True:
                command.append(value if isinstance(value, str) else json.dumps(value))
        self.url, self._log = f"http://127.0.0.1:{port}", folder / "log"
        environment = environment_for(release, folder) | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, process_group=0)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        if kind:
            print(self.log())
        self._folder.cleanup()

    def wait_ready(self):
        wait_until(lambda: self.process.poll() is not None or "startup complete" in self.log(), PATIENCE, 0.2)
        assert self.process.poll() is None, "vLLM did not start"

    def log(self):
        return self._log.read_text()

    def post(self, path, **body):
        with self._send(path, body) as response:
            return json.load(response)

    def stream(self, path, **body):
        with self._send(path, body | {"stream": True}) as response:
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))

    def metrics(self):
        """The plugin's."""
        return scrape(re.search(r"plugin's metrics are at (\S+)/metrics", self.log())[1])

    def _send(self, path, body):
        request = Request(self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        return _open(request, timeout=PATIENCE)


def scrape(url):
    """{(name, *its labels' values, sorted by label): value}"""
    with _open(f"{url}/metrics", timeout=PATIENCE) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (each.name.removeprefix("dspark_engine_"), *map(each.labels.get, sorted(each.labels))): each.value
        for family in families
        for each in family.samples
    }


def total(metrics, *key):
    """The sum of the samples whose name and first labels are these."""
    return sum(value for name, value in metrics.items() if name[: len(key)] == key)
