"""What every format provides, and the checks that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

Shape = tuple[int | None, ...]  # None stands for any positive size
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Format(ABC):
    @classmethod
    @abstractmethod
    def read(
        cls, tensors: Mapping[str, Tensor], name: str, weight: Tensor | None, shape: Shape
    ) -> Self | None:
        """None if the linear has another format. `shape` is [out, in].

        `weight` is its `.weight` or `.weight_packed`, if it has either.
        """

    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def stored(self) -> dict[str, Tensor]:
        """Its tensors in a checkpoint, by suffix."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """fp32 [out, in], without any bias. It is for references and tools, not for a fast path."""

    def slice_outputs(self, start: int, stop: int) -> Self:
        """A view of outputs start..stop-1. `stop` may lie past the end."""
        return self.map_tensors(lambda tensor: tensor[start:stop])

    def take_outputs(self, ids: Tensor) -> Self:
        """A copy of those outputs, for a pruned vocabulary."""
        raise ValueError(f"the outputs of a matrix in {self.label} share scales, so it can't be pruned")

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The same matrix with `function` applied to each tensor, to move it for instance."""
        return replace(self, **{field: function(tensor) for field, tensor in self._tensors().items()})

    def _tensors(self) -> dict[str, Tensor]:
        return {field: value for field, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class OutByIn(Format):
    weight: Tensor

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]


def check_cut(start: int, unit: int) -> None:
    if start % unit:
        raise ValueError(f"this matrix can be cut only at multiples of {unit} outputs, not at {start}")


def decode_bytes(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Through a table, which needs no 8-bit float support on the device."""
    table = torch.arange(256, dtype=torch.uint8).view(dtype).float().to(codes.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def unpack_nibbles(pairs: Tensor) -> Tensor:
    """uint8 [rows, n] to [rows, 2n], the low nibble first."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


def e4m3_bytes(key: str, tensor: Tensor) -> Tensor:
    """0x7F and 0xFF are e4m3's only NaNs. Refusing them here spares every kernel a special case."""
    codes = tensor.view(torch.uint8)
    if not codes.is_meta and (codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F):
        raise ValueError(f"{key} holds NaN")
    return codes


def check_finite(key: str, tensor: Tensor) -> None:
    if not tensor.is_meta and not tensor.isfinite().all():
        raise ValueError(f"{key} holds NaN or infinity")


def read_scales(
    tensors: Mapping[str, Tensor],
    key: str,
    shape: Shape | None = None,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> Tensor:
    """Scales that are floats, of any shape unless one is given."""
    if key not in tensors:
        raise ValueError(f"{key} is missing")
    scale = tensors[key]
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        raise ValueError(f"{key} is {scale.dtype}, as in MXFP4 and MXFP8, which are not supported")
    check_tensor(key, scale, dtypes, shape or (None,) * scale.ndim)
    if scale.dtype in FLOATS:
        check_finite(key, scale)
    return scale


def read_exponents(tensors: Mapping[str, Tensor], key: str, shape: Shape) -> Tensor:
    """E8M0 scales, as bytes."""
    scale = fetch(tensors, key, (torch.float8_e8m0fnu, torch.uint8), shape).view(torch.uint8)
    if not scale.is_meta and scale.max() == 0xFF:
        raise ValueError(f"{key} holds NaN")
    return scale


def fetch(tensors: Mapping[str, Tensor], key: str, dtypes: tuple[torch.dtype, ...], shape: Shape) -> Tensor:
    if key not in tensors:
        raise ValueError(f"{key} is missing")
    tensor = tensors[key]
    check_tensor(key, tensor, dtypes, shape)
    return tensor


def check_tensor(key: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: Shape) -> None:
    if tensor.dtype not in dtypes:
        raise ValueError(f"{key} is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    fits = tensor.ndim == len(shape) and all(
        size > 0 and wanted in (None, size) for size, wanted in zip(tensor.shape, shape, strict=True)
    )
    if not fits:
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{key} has shape {list(tensor.shape)}; expected [{expected}]")
