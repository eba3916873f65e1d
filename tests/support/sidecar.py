"""Sidecars for tests: in a thread (quick), or as a real `dspark serve` process (imports torch, so slow)."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from dspark.server import Server

ANY_PORT = "tcp://127.0.0.1:*"
PATIENCE = 60.0  # seconds; a deadline that a loaded machine does not miss


@contextmanager
def ipc_endpoint():
    """pytest's own temporary paths can be too long for a socket."""
    with tempfile.TemporaryDirectory(prefix="dspark") as folder:
        yield f"ipc://{folder}/socket"


def wait_until(condition, timeout=PATIENCE, pause=0.005):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(pause)
    return value


def fetch(url):
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def memory_of(pid, field="VmRSS"):
    """In bytes. `pid` may be "self"."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


class ThreadSidecar:
    """`with ThreadSidecar(drafter) as sidecar:` serves on `sidecar.endpoint`. Options go to `Server`."""

    def __init__(self, drafter, endpoint=ANY_PORT, *, kind=Server, **options):
        self.drafter, self.endpoint, self.options, self._kind = drafter, endpoint, options, kind
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self, drafter=None):
        """After `stop`, a new run on the same endpoint."""
        self.drafter = drafter or self.drafter
        self.server = self._kind(self.drafter, self.endpoint, **self.options)
        self.endpoint = self.server.endpoint
        self._error = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def stop(self):
        """Raises whatever ended the server's loop."""
        self.server.stop()
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()
        error, self._error = self._error, None
        if error:
            raise error

    def restart(self, drafter=None):
        self.stop()
        self.start(drafter)

    def _serve(self):
        try:
            self.server.serve_forever()
        except Exception as error:
            self._error = error


class ProcessSidecar:
    """`with ProcessSidecar(checkpoint, "--slots", "4")` runs `dspark serve`, and waits until it is ready.

    `sidecar.ready` holds each replica's JSON line, and `sidecar.log()` what it has written to stderr.
    """

    def __init__(self, checkpoint, *arguments, endpoint=ANY_PORT, replicas=1, env=None, program=None):
        program = program or [sys.executable, "-m", "dspark.tools"]
        self._command = [*program, "serve", str(checkpoint), "--json", "--exit-with-stdin", "--threads", "1"]
        self._command += ["--device", ",".join(["cpu"] * replicas), *map(str, arguments)]
        self.endpoint, self._replicas, self._env = endpoint, replicas, env
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self, wait=True):
        """After `kill` or `stop`, a new process on the same endpoint."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*self._command, "--bind", self.endpoint],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._env,
            bufsize=0,
        )
        if wait:
            self.ready = [self.next_ready() for _ in range(self._replicas)]
            self.endpoint = ",".join(line["endpoint"] for line in self.ready)

    def next_ready(self, timeout=5 * PATIENCE):
        line = select.select([self.process.stdout], [], [], timeout)[0] and self.process.stdout.readline()
        if not line:
            self.kill()
            raise AssertionError(f"the sidecar did not start:\n{self.log()}")
        return json.loads(line)

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()  # the process shares the file's offset

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        return self._reap()

    def stop(self):
        """Sends SIGTERM, and returns the exit code."""
        self.process.terminate()
        self.thaw()
        return self._reap()

    def _reap(self):
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self.process.stdin.close()
            self.process.stdout.close()
