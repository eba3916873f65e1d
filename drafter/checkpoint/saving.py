"""Writes a checkpoint folder, whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from .tensor_files import DTYPES, open_shard, raw_bytes

WEIGHTS_FILE = "model.safetensors"


def require_vacant(folder: Path) -> None:
    """Call this before long work, so that its result has somewhere to go."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; nothing is overwritten")
    if folder.resolve() == Path.cwd() or folder.resolve().is_mount():
        raise ValueError(
            "the working directory or a mount point can't be the destination, which is replaced whole; "
            "name a folder inside it"
        )
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    if not os.access(folder.resolve().parent, os.W_OK):
        raise PermissionError(f"can't write in {folder.resolve().parent}")


def save_checkpoint(folder: Path, tensors: dict[str, Tensor], json_files: dict[str, Any]) -> None:
    require_vacant(folder)
    folder = folder.resolve()
    unfinished = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.part")
    unfinished.mkdir()
    try:
        TensorFile(unfinished / WEIGHTS_FILE, tensors).write(tensors)
        publish(unfinished, folder, json_files)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def publish(unfinished: Path, folder: Path, json_files: dict[str, Any]) -> None:
    """Gives finished weights their config, without which nothing loads them, and then their name."""
    flush(unfinished / WEIGHTS_FILE)
    for name in sorted(json_files, key="config.json".__eq__):
        document = json_files[name]
        (unfinished / name).write_text(
            json.dumps(document, indent=1 if isinstance(document, dict) else None) + "\n"
        )
        flush(unfinished / name)
    unfinished.replace(folder)


def flush(path: Path) -> None:
    """Otherwise a power cut could keep the renaming and lose the contents."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


class TensorFile:
    """A safetensors file whose layout is fixed at the start, and whose tensors arrive one by one.

    Opening it again with the same outlines keeps what was written.
    """

    def __init__(self, path: Path, outlines: Mapping[str, Tensor]) -> None:
        dtype_names = {dtype: name for name, dtype in DTYPES.items()}
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        size = 0
        # The format allows no gaps, so only putting the widest types first keeps every tensor aligned.
        for name, outline in sorted(outlines.items(), key=lambda item: (-item[1].itemsize, item[0])):
            span = [size, size := size + outline.nbytes]
            header[name] = {"dtype": dtype_names[outline.dtype], "shape": outline.shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        start = 8 + len(text)

        path.touch()
        needed, free = start + size - 512 * path.stat().st_blocks, shutil.disk_usage(path.parent).free
        if needed > free:
            raise OSError(f"{path} needs {needed / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free")
        with path.open("r+b") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(start + size)
        self._shard, self._start, self._header = open_shard(path), start, header

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        with self._shard.path.open("r+b") as file:
            for name, tensor in tensors.items():
                entry = self._header[name]
                assert (tensor.dtype, tensor.shape) == (DTYPES[entry["dtype"]], entry["shape"]), name
                file.seek(self._start + entry["data_offsets"][0])
                file.write(raw_bytes(tensor.contiguous()))

    def read(self, name: str) -> Tensor:
        return self._shard.read(name)
