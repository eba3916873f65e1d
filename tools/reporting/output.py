"""Where a page or a calibration is written."""

from pathlib import Path


def check_destination(path: Path, logs: list[Path]) -> None:
    """Before the logs are read. `--out *.jsonl` is an easy slip, and must not cost a log."""
    if path.is_dir():
        raise OSError(f"cannot write {path}: it is a folder")
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(16)
        text = head.decode("utf-8-sig", "replace").lstrip()
        is_given = any(log.exists() and log.samefile(path) for log in logs)
        if is_given or text.startswith('{"v"') or head.startswith(b"\x1f\x8b"):
            raise ValueError(f"{path} is a log, so it is not overwritten; name another file")
