"""DEST.partial: where a quantisation keeps its work until it is whole, so that a rerun can continue it."""

import fcntl
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ...drafter.checkpoint.saving import WEIGHTS_FILE, TensorFile, publish
from ...drafter.checkpoint.tensor_files import raw_bytes
from ...protocol.reading import MIB, failure, read_bytes, read_json

_FORMAT_VERSION = 1
_MOST_BYTES = 64 * MIB  # of the job or its journal
_JOB, _NEW_JOB = "job.json", "job.new"


def workspace_folder(dest: Path) -> Path:
    return Path(f"{dest.resolve()}.partial")


class Workspace:
    """The weights file, and a journal of the matrices in it.

    An entry counts only if the file still holds the bytes that it names. So no write has to be atomic or
    in order, and whatever a crash tore is simply done again.
    """

    def __init__(self, folder: Path, outlines: Mapping[str, Tensor]) -> None:
        self.calibration_folder = folder / "calibration"
        self._checkpoint, self._journal = folder / "checkpoint", folder / "journal.jsonl"
        self._checkpoint.mkdir(exist_ok=True)
        (self._checkpoint / "config.json").unlink(missing_ok=True)
        self.weights = TensorFile(self._checkpoint / WEIGHTS_FILE, outlines)
        self.finished: dict[str, dict[str, Any]] = {}
        try:
            lines = read_bytes(self._journal, _MOST_BYTES).splitlines() if self._journal.exists() else []
        except ValueError as error:
            raise failure(f"read {self._journal}", error) from None
        for line in filter(None, lines):
            with suppress(ValueError, KeyError, TypeError, RecursionError):
                entry = json.loads(line)
                if entry["sha256"] == self._digest(entry["tensors"], entry["report"]):
                    self.finished[entry["report"]["name"]] = entry["report"]

    def finish(self, tensors: Mapping[str, Tensor], report: dict[str, Any]) -> None:
        self.weights.write(tensors)
        entry = {"report": report, "tensors": list(tensors), "sha256": self._digest(tensors, report)}
        with self._journal.open("a") as journal:
            journal.write(f"\n{json.dumps(entry)}")  # the line before may have been cut off
        self.finished[report["name"]] = report

    def publish(self, dest: Path, json_files: dict[str, Any]) -> None:
        publish(self._checkpoint, dest.resolve(), json_files)

    def _digest(self, names: Iterable[str], report: dict[str, Any]) -> str:
        digest = hashlib.sha256(json.dumps(report).encode())
        for name in names:
            digest.update(raw_bytes(self.weights.read(name)))
        return digest.hexdigest()


@contextmanager
def open_workspace(dest: Path, job: dict[str, Any], outlines: Mapping[str, Tensor]) -> Iterator[Workspace]:
    """`job` is all that the result depends on. The folder stays behind only if it holds work to resume."""
    folder = workspace_folder(dest)
    if folder.is_symlink() or folder.is_file():
        raise FileExistsError(f"{folder} is in the way; move it, or choose another destination")
    folder.mkdir(exist_ok=True)
    with _locked(folder):
        _claim(folder, {"format_version": _FORMAT_VERSION, **job})
        try:
            yield Workspace(folder, outlines)
        except BaseException:
            if not any((folder / name).exists() for name in ("journal.jsonl", "calibration")):
                shutil.rmtree(folder)
            else:
                print(f"The work so far is in {folder}; the same command continues it.", file=sys.stderr)
            raise
        shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so it is never stale."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another `dspark quantize` is working in {folder}") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


def _claim(folder: Path, job: dict[str, Any]) -> None:
    if {path.name for path in folder.iterdir()} <= {_NEW_JOB}:
        (folder / _NEW_JOB).write_text(json.dumps(job, indent=1))
        (folder / _NEW_JOB).replace(folder / _JOB)
        return
    try:
        earlier = dict(read_json(folder / _JOB, _MOST_BYTES))
        version = earlier["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise FileExistsError(
            f"{folder} is not an unfinished quantisation that can be read; move it, or choose another "
            "destination"
        ) from None
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this release reads {_FORMAT_VERSION}; finish it "
            "with the release that began it, or delete it"
        )
    if changed := [key for key in job if earlier.get(key) != job[key]]:
        raise ValueError(
            f"{folder} holds an unfinished run that differs in its {', '.join(changed)}; repeat that run's "
            f"command ({_JOB} has its settings), or delete the folder to start again"
        )
