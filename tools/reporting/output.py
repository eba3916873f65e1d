"""Where a page or a calibration is written."""

import os
from pathlib import Path


def check_destination(path: Path, logs: list[Path]) -> None:
    """Before the logs are read. `--out *.jsonl` is an easy slip, and must not cost a log."""
    if path.is_dir():
        raise OSError(f"cannot write {path}: it is a folder")
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(16)
        is_log = head.startswith(b"\x1f\x8b") or head.decode("utf-8-sig", "replace").lstrip().startswith(
            '{"v"'
        )
        if is_log or any(log.exists() and log.samefile(path) for log in logs):
            raise ValueError(f"{path} is a log, so it is not overwritten; name another file")


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_text(text, encoding="utf-8")
            return
        final = path.resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        partial = final.with_name(f".{final.name}.{os.getpid()}")
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
