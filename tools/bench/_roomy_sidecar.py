"""A private sidecar with options of a benchmark's choosing."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from .._sidecar import PrivateSidecar, private_sidecar


@contextmanager
def sidecar_with(checkpoint: str, *options: str) -> Iterator[PrivateSidecar]:
    """Replaces the usual process, before it has loaded anything, with one that has `options` too."""
    with private_sidecar(checkpoint) as usual, tempfile.TemporaryFile() as log:
        usual.process.kill()
        usual.process.wait()
        assert isinstance(usual.process.args, list)
        pipe, command = subprocess.PIPE, [*usual.process.args, *options]  # of two values, the last counts
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True
        ) as process:
            try:
                yield replace(usual, process=process, log=log)
            finally:
                process.kill()
