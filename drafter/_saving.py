"""Writes a checkpoint folder, whole or not at all."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor


def require_vacant(folder: Path) -> None:
    """Call this before long work, so that its result has somewhere to go."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; nothing is overwritten")
    if folder.resolve() == Path.cwd():
        raise ValueError(
            "the working directory can't be the destination, which is replaced whole; name a folder"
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
        for name, document in json_files.items():
            text = json.dumps(document, indent=1 if isinstance(document, dict) else None)
            (unfinished / name).write_text(text + "\n")
        save_file(tensors, unfinished / "model.safetensors", {"format": "pt"})
        shutil.copymode(unfinished / "config.json", unfinished / "model.safetensors")  # it ignores the umask
        unfinished.replace(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
