"""The process of one part. It reports through a file, a line of JSON at a time, which outlasts a crash."""

import json
import os
import signal
import sys
import traceback
from pkgutil import resolve_name
from threading import Thread

from .plan import FULL, SHORT, SkippedError


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)  # the supervisor gave this process a group of its own


def _run(path: str, function: str, device: str, form: str, *arguments: str) -> None:
    Thread(target=_end_with_parent, daemon=True).start()
    with open(path, "a", buffering=1) as report:
        try:
            for row in resolve_name(function)(device, SHORT if form == "short" else FULL, *arguments):
                report.write(json.dumps({"row": row}) + "\n")
            outcome = {"status": "ok"}
        except SkippedError as reason:
            outcome = {"status": "skipped", "error": str(reason)}
        except Exception as error:
            traceback.print_exc()
            outcome = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
        report.write(json.dumps(outcome) + "\n")


if __name__ == "__main__":
    _run(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # an orderly exit can hang on a faulted card
