"""A sidecar process that belongs to one command and never outlives it."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BufferedReader
from typing import IO, TYPE_CHECKING, Annotated, cast

import typer

if TYPE_CHECKING:
    from ..client import Client, ServerInfo

BUNDLED_DRAFTER = "demo"
BUNDLED_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"

DrafterOption = Annotated[str, typer.Option(help="The drafter's checkpoint: a folder, a hub id or `demo`.")]
TargetOption = Annotated[str | None, typer.Option(help="The target. Default: the one the drafter names.")]

# Settings meant for a deployed sidecar, which would lock or misplace this one.
_DEPLOYMENT_VARIABLES = ("KEY", "ALLOW", "SERVER_KEY", "CLIENT_KEY", "METRICS", "DEVICE", "CALIBRATION")
_LOG_VARIABLES = ("LOG_FORMAT",)  # its last line is quoted if it fails to start
# These describe a checkpoint of the user's, which the bundled one is not.
_CHECKPOINT_VARIABLES = ("WINDOW", "TARGET", "BLOCK_LAYOUT", "TAP_IDS", "IGNORE_KEYS", "DEPTHS", "N_OUTS")
_POOL_SHARE = "0.05"  # the target may be about to load on the same card
_CALL_SECONDS = 5.0  # these commands measure drafts, so they would rather wait than go without
SOCKET_FOLDER_LIMIT = 70  # bytes; a socket's whole path may have about 100


@dataclass(frozen=True)
class PrivateSidecar:
    client: "Client"
    checkpoint: str
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def wait_ready(self) -> "ServerInfo":
        """Waits as long as the process lives, since a download has no deadline."""
        output = cast(BufferedReader, self.process.stdout)
        if output.peek():  # its ready line, left unread for the next call
            return self.client.wait_ready()
        self.process.wait()
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        cause = lines[-1].removeprefix("error: ") if lines else f"exit status {self.process.returncode}"
        raise OSError(f"the sidecar did not start: {cause}")

    def default_target(self) -> str:
        if self.checkpoint == BUNDLED_DRAFTER:
            return BUNDLED_TARGET  # known without the handshake, so the two can load side by side
        info = self.wait_ready()
        if not info.target:
            raise ValueError(f"{self.checkpoint} does not name its target; give one with --target")
        return info.target


@contextmanager
def private_sidecar(checkpoint: str, *options: str) -> Iterator[PrivateSidecar]:
    """Starts `dspark serve` on a socket that only this user can reach, and doesn't wait for it.

    `options` are serve's, and win over the usual ones.
    """
    from ..client import Client

    for name in (
        _DEPLOYMENT_VARIABLES + _LOG_VARIABLES + _CHECKPOINT_VARIABLES * (checkpoint == BUNDLED_DRAFTER)
    ):
        os.environ.pop(f"DSPARK_{name}", None)
    with ExitStack() as stack:
        for ending in (signal.SIGTERM, signal.SIGHUP):
            if (previous := signal.getsignal(ending)) != signal.SIG_IGN:
                signal.signal(ending, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, ending, previous)
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= SOCKET_FOLDER_LIMIT else "/tmp"
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dspark-", dir=parent))
        endpoint = f"ipc://{folder}/sidecar"
        log = stack.enter_context(tempfile.TemporaryFile())
        command = [sys.executable, "-P", "-m", __package__, "serve", checkpoint, "--bind", endpoint]
        # In a session of its own, Ctrl-C reaches only us. If we are killed outright, its stdin closes.
        process = subprocess.Popen(
            [
                *command,
                "--pool-share",
                _POOL_SHARE,
                "--slots",
                "2",
                "--batch-sizes",
                "1",
                "--json",
                "--exit-with-stdin",
                *options,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)  # it holds nothing worth a clean exit
        client = stack.enter_context(Client(endpoint, timeout=_CALL_SECONDS))
        yield PrivateSidecar(client, checkpoint, process, log)
