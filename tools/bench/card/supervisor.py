"""Runs a part in a process of its own, since a fault ends a process's use of the card."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...sidecar import SOCKET_FOLDER_LIMIT
from . import child
from .plan import Part

_POLL_SECONDS = 0.5
_KILL_SECONDS = 3.0  # a process that is stuck in the driver may never end
_LOG_LINES = 40
# They are meant for a deployed sidecar or for kernel tests, and would break a part.
_UNWANTED_VARIABLES = ("DSPARK_SERVER_KEY", "DSPARK_CLIENT_KEY", "TRITON_INTERPRET")


def run_part(
    part: Part, device: str, form: str, seconds: float, on_progress: Callable[[dict[str, Any]], None]
) -> None:
    """`on_progress` gets the result whenever it grows, and last of all with its final status."""
    result: dict[str, Any] = {"status": "running", "rows": []}
    on_progress(result)
    started = time.monotonic()
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= SOCKET_FOLDER_LIMIT else "/tmp"
    with tempfile.TemporaryDirectory(prefix="dspark-", dir=parent, ignore_cleanup_errors=True) as folder:
        report, log = Path(folder, "report"), Path(folder, "log")
        report.touch()
        process = _start([str(report), part.function, device, form, *part.arguments], folder, log)
        ending = {"status": "interrupted"}
        try:
            while process.poll() is None and (left := started + seconds - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, _POLL_SECONDS))
                if (rows := _read(report)["rows"]) != result["rows"]:
                    on_progress(result := result | {"rows": rows})
            ending = _ending(process.returncode, seconds)
        finally:
            _stop(process)
            reported = _read(report)
            result = reported if "status" in reported else ending | reported
            if result["status"] not in ("ok", "skipped"):
                result["log"] = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
            on_progress(result | {"seconds": round(time.monotonic() - started, 1)})


def _start(arguments: list[str], folder: str, log: Path) -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name not in _UNWANTED_VARIABLES}
    environment |= {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TMPDIR": folder,  # so that a killed part leaves nothing behind
        "HF_HUB_OFFLINE": "1",
        "PYTHONFAULTHANDLER": "1",
    }
    with log.open("wb") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", child.__name__, *arguments],
            stdin=subprocess.PIPE,  # it closes if we are killed, and the part then ends itself
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With the compilers or the server that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=_KILL_SECONDS)


def _read(report: Path) -> dict[str, Any]:
    """NaN becomes null, which any JSON reader takes."""
    *lines, _unfinished = report.read_text().split("\n")
    messages = [json.loads(line, parse_constant=lambda name: None) for line in lines]
    outcome: dict[str, Any] = next((message for message in messages if "status" in message), {})
    return outcome | {"rows": [message["row"] for message in messages if "row" in message]}


def _ending(code: int | None, seconds: float) -> dict[str, str]:
    """For a part that didn't say how it ended."""
    if code is None:
        return {"status": "timed out", "error": f"stopped after {seconds:.0f} s; --minutes gives more time"}
    cause = (
        f"exited with status {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"
    )
    hint = ", as when the host runs out of memory" if code == -signal.SIGKILL else ""
    return {"status": "failed", "error": f"its process {cause}{hint}"}
