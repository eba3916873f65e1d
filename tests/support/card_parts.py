"""Stand-ins for the parts of `dspark bench card`, each of which ends in its own way. None imports torch."""

import getpass
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from dspark.tools.bench.card.plan import SkippedError


def machine(device, form):
    if device == "cuda:9":
        raise ValueError("there is no cuda:9")
    card = {"driver": "580.1", "multiprocessors": 82, "memory_bytes": 24 << 30, "free_bytes": 23 << 30}
    yield {"device": "cuda:0", "hardware": "A card", "host_processor": "A host", "versions": {}, **card}


def succeeds(device, form):
    yield {"batches": form.batch_sizes, "figure": float("nan")}


def is_skipped(device, form):
    raise SkippedError("nothing to do")


def raises(device, form):
    yield {"step": 1}
    who = f"{getpass.getuser()}@{socket.gethostname()}"
    raise MemoryError(f"{who} can't fill {Path.home() / 'cache' / 'kernel.cubin'} | twice")


def is_killed(device, form):
    yield {"step": 1}
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(device, form):
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    yield {"processes": [os.getpid(), helper.pid]}
    time.sleep(60)


def waits_to_be_saved(device, form, path):
    yield {"step": 1}
    while not (saved := json.loads(Path(path).read_text())["parts"]["watcher"])["rows"]:
        time.sleep(0.02)
    yield {"saved": saved}
