"""Single tensors of safetensors files, and what is wrong with a file that won't open."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"
GGUF_ADVICE = "GGUF, which is for llama.cpp; give the safetensors checkpoint that it was converted from"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MOST_DIMENSIONS = 8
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
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def outline(self) -> Tensor:
        """A meta tensor: the dtype and shape, without reading anything."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Shard(NamedTuple):
    path: Path
    entries: dict[str, tuple[str, list[int]]]  # each tensor's dtype and shape
    file: safe_open | None = None  # None for one that was not downloaded

    def read(self, name: str) -> Tensor:
        assert self.file
        try:
            return self.file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{name} can't be read from {self.path}: {error}") from None


def open_shard(path: Path) -> Shard:
    """It is read, not mapped: back ends repack weights, and a mapping would count them twice in memory."""
    refuse_stand_in(path)
    try:
        file = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise CheckpointError(
            _cut_off(path) or f"{path} is not a safetensors file, or is damaged: {error}"
        ) from None
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    return Shard(path, {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}, file)


def list_tensors(shards: Iterable[Shard], wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
    found, homes = {}, dict[str, Path]()
    for shard in shards:
        for name in filter(wanted, shard.entries):
            dtype, shape = shard.entries[name]
            if dtype not in DTYPES:
                raise CheckpointError(f"{name} has the unsupported dtype {dtype}")
            if len(shape) > _MOST_DIMENSIONS:
                raise CheckpointError(
                    f"{name} has {len(shape):,} dimensions; the limit is {_MOST_DIMENSIONS}"
                )
            if homes.setdefault(name, shard.path) != shard.path:
                raise CheckpointError(f"{name} is in both {homes[name]} and {shard.path}")
            found[name] = StoredTensor(DTYPES[dtype], tuple(shape), partial(shard.read, name))
    return found


def refuse_stand_in(path: Path) -> None:
    """Says what a file is, if its first bytes show that it isn't what its name or place promised."""
    if path.exists() and not path.is_file():
        raise CheckpointError(f"{path} is a folder, a pipe or a device, not a file")
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.startswith(b"GGUF"):
        raise CheckpointError(f"{path} is {GGUF_ADVICE}")


def _cut_off(path: Path) -> str | None:
    """Says where a file ends early, which the library doesn't."""
    size = path.stat().st_size
    with (
        path.open("rb") as file,
        suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError),
    ):
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(size, _MAX_HEADER_BYTES):
            return f"{path} is not a safetensors file, or is truncated inside its header"
        entries = json.loads(file.read(start - 8))
        ends = (
            (start + each["data_offsets"][1], name)
            for name, each in entries.items()
            if name != "__metadata__"
        )
        end, name = min(each for each in ends if each[0] > size)
        return (
            f"{name} is truncated: {path} has {size:,} bytes, and it ends at {end:,}; download the file again"
        )
    return None
