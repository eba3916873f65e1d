"""Reads single tensors from safetensors files.

The safetensors library maps whole files, which would count a drafter twice in resident memory while a
back end repacks it, and it rejects a cut-off file without saying which tensor was lost.
"""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._errors import CheckpointError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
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


def list_tensors(paths: Iterable[Path], wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
    """Reads headers only."""
    found: dict[str, StoredTensor] = {}
    for path in paths:
        header, data_start = _read_header(path)
        held = [_locate(name, entry, path, data_start) for name, entry in header.items() if wanted(name)]
        size = path.stat().st_size
        for tensor in sorted(held, key=lambda tensor: tensor.offset):
            if tensor.offset + tensor.nbytes > size:
                raise CheckpointError(
                    f"{tensor.name} is truncated: {path} has {size:,} bytes, and it ends at "
                    f"{tensor.offset + tensor.nbytes:,}; download the file again"
                )
            if tensor.name in found:
                raise CheckpointError(f"{tensor.name} is in both {found[tensor.name].path} and {path}")
            found[tensor.name] = tensor
    return found


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    with path.open("rb") as file:
        prefix = file.read(8)
        if prefix == b"version ":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        length = int.from_bytes(prefix, "little")
        try:
            header = json.loads(file.read(length)) if length <= _MAX_HEADER_BYTES else None
        except (ValueError, RecursionError):
            header = None
    if not isinstance(header, dict):
        raise CheckpointError(f"{path} is not a safetensors file, or is truncated inside its header")
    return header, 8 + length


def _locate(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
            if dtype not in _DTYPES:
                raise CheckpointError(f"{name} has the unsupported dtype {dtype}")
            tensor = StoredTensor(name, path, data_start + start, _DTYPES[dtype], tuple(shape))
            sizes_valid = all(type(size) is int and size >= 0 for size in (start, *shape))
            if sizes_valid and tensor.nbytes == end - start:
                return tensor
    raise CheckpointError(f"{name} has a damaged header entry in {path}")
