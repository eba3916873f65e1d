"""A test's handle on a real vLLM engine, which runs in another environment."""

import json
import os
import select
import subprocess
import tempfile
from pathlib import Path

from support.vllm_cpu import ENVIRONMENT

PATIENCE = 1200  # seconds; a first start compiles vLLM's modules, perhaps on a loaded machine


def release_folder(release):
    return Path(os.environ["DSPARK_VLLM_PYTHON"]).parents[1] / f"vllm-{release}"


def environment_for(release, *paths):
    """The checkout is not on its path, so the plugin comes from its wheel."""
    search = os.pathsep.join(map(str, (release_folder(release), Path(__file__).parents[1], *paths)))
    return (
        os.environ
        | ENVIRONMENT
        | {"VLLM_CACHE_ROOT": str(release_folder(release) / "cache"), "PYTHONPATH": search}
    )


class VllmError(Exception):
    pass


class VllmProcess:
    """`call` runs a method of `vllm_driver.Driver`. The attributes gather what the steps gave."""

    def __init__(self, release="0.35"):
        self.tokens, self.cached, self.passes, self.preempted = {}, {}, [], set()
        self._folder = tempfile.TemporaryDirectory(prefix="vllm")
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [os.environ["DSPARK_VLLM_PYTHON"], "-P", "-m", "support.vllm_driver"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment_for(release),
                bufsize=0,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._folder, self._process:
            self._process.kill()

    def call(self, method, **arguments):
        self._process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
        replies = self._process.stdout
        line = select.select([replies], [], [], PATIENCE)[0] and replies.readline()
        assert line, f"vLLM did not answer {method}:\n{self.log()}"
        reply = json.loads(line)
        if "error" in reply:
            raise VllmError(reply["error"]) from RuntimeError(f"vLLM's log:\n{self.log()}")
        return reply["result"]

    def step(self):
        """Returns whether there is more to do."""
        result = self.call("step")
        self.tokens |= result["tokens"]
        self.cached |= result["cached"]
        self.preempted.update(result["preempted"])
        self.passes += result["passes"]
        return result["busy"]

    def finish(self):
        while self.step():
            pass

    def log(self):
        return self._log.read_text()
