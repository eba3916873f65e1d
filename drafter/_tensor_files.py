"""Reads single tensors from safetensors files.

The safetensors library maps whole files, which would count a drafter twice in resident memory while a
back end repacks it, and it rejects a cut-off file without saying which tensor was lost.
"""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"
GGUF_ADVICE = "GGUF, which is for llama.cpp; give the safetensors checkpoint that it was converted from"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def outline(self) -> Tensor:
        """A meta tensor: the dtype and shape, without reading anything."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(raw_bytes(tensor)) != self.nbytes:
                raise CheckpointError(f"{self.name} is truncated: {self.path} ends inside it")
        return tensor


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Header(NamedTuple):
    path: Path
    entries: dict[str, Any]
    data_start: int
    file_size: int | None  # None for a file that was not downloaded


def list_tensors(headers: Iterable[Header], wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for path, entries, data_start, size in headers:
        names = (name for name in entries if name != "__metadata__" and wanted(name))
        held = [_locate(name, entries[name], path, data_start) for name in names]
        for tensor in sorted(held, key=lambda tensor: tensor.offset):
            if size is not None and tensor.offset + tensor.nbytes > size:
                raise CheckpointError(
                    f"{tensor.name} is truncated: {path} has {size:,} bytes, and it ends at "
                    f"{tensor.offset + tensor.nbytes:,}; download the file again"
                )
            if tensor.name in found:
                raise CheckpointError(f"{tensor.name} is in both {found[tensor.name].path} and {path}")
            found[tensor.name] = tensor
    return found


def refuse_stand_in(path: Path) -> None:
    """Says what a file is, if its first bytes show that it isn't what its name or place promised."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.startswith(b"GGUF"):
        raise CheckpointError(f"{path} is {GGUF_ADVICE}")


def read_header(path: Path) -> Header:
    refuse_stand_in(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            entries = json.loads(file.read(length)) if length <= min(size, _MAX_HEADER_BYTES) else None
        except (ValueError, RecursionError):
            entries = None
    if not isinstance(entries, dict):
        raise CheckpointError(f"{path} is not a safetensors file, or is truncated inside its header")
    return Header(path, entries, 8 + length, size)


def _locate(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
            if dtype not in DTYPES:
                raise CheckpointError(f"{name} has the unsupported dtype {dtype}")
            tensor = StoredTensor(name, path, data_start + start, DTYPES[dtype], tuple(shape))
            sizes_valid = all(type(size) is int and 0 <= size < 1 << 48 for size in (start, *shape))
            if sizes_valid and tensor.nbytes == end - start:
                return tensor
    raise CheckpointError(f"{name} has a damaged header entry in {path}")
