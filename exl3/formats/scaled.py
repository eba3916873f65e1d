"""What the back ends see of any format whose codes have a float scale for each group of inputs."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ._base import OutByIn, decode_bytes, unpack_nibbles
from .trellis import padded

Code = Literal["e4m3", "int4", "int8"]
CODE_BITS: dict[Code, int] = {"e4m3": 8, "int4": 4, "int8": 8}
LEAST_GROUP = 32


@dataclass(frozen=True)
class ScaledMatrix(OutByIn):
    """W[r, c] = (code[r, c] - zeros[r, c // group]) * scales[r, c // group]

    A subclass only reads and writes its tensors: every back end has kernels for each `Code`.
    """

    weight: Tensor  # uint8 [out, bytes]; of two codes in a byte, the earlier is the low nibble
    scale: Tensor  # in the checkpoint's own shape and dtype

    @property
    @abstractmethod
    def code(self) -> Code: ...

    @property
    @abstractmethod
    def stated_group(self) -> int | None:
        """A power of two from LEAST_GROUP up, or None if a row has one scale."""

    @abstractmethod
    def scales(self) -> Tensor:
        """[out, groups], in any float dtype."""

    def zeros(self) -> Tensor | int:
        """Unsigned integers [out, groups], or one for all."""
        return 0

    @property
    def group(self) -> int:
        return self.stated_group or padded(self.in_features)

    def scale_words(self, multiplier: float = 1) -> Tensor:
        """int32 [out, groups]: fp32 scales whose lowest bits, for integer codes, give way to the zero.

        bf16 and fp16 scales lose nothing. fp32 ones keep 20 bits beside int4 codes, and 16 beside int8.
        """
        shape = (self.out_features, -(-self.in_features // self.group))
        if (scales := self.scales()).shape != shape:
            raise ValueError(f"scales {list(scales.shape)} don't fit groups of {self.group} inputs")
        words = (scales.float() * multiplier).view(torch.int32)
        if self.code == "e4m3":
            return words
        step = 1 << CODE_BITS[self.code]
        return words.add_(step // 2).bitwise_and_(-step).bitwise_or_(self.zeros())

    def dequantize(self) -> Tensor:
        if self.code == "e4m3":
            values = decode_bytes(self.weight, torch.float8_e4m3fn)
        else:
            values = (unpack_nibbles(self.weight) if self.code == "int4" else self.weight).float()
        values = values[:, : self.in_features]
        groups = torch.arange(self.in_features, device=values.device) // self.group
        zeros = self.zeros()
        values -= zeros[:, groups] if isinstance(zeros, Tensor) else zeros
        return values.mul_(self.scales()[:, groups]).contiguous()
