"""What every launcher shares."""

from typing import Any

import torch
import triton
from torch import Tensor

from ...exl3.launch import launch_triton


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Launches on contiguous tensors, with every multiplication and addition rounded as written.

    Left to itself the compiler fuses them where it likes. That would skip the rounding of RoPE angles,
    and could give the rows of one tile different bits.
    """
    for name, value in zip(kernel.arg_names, args, strict=False):
        if isinstance(value, Tensor) and not value.is_contiguous():
            raise ValueError(
                f"{kernel.fn.__name__} needs a contiguous `{name}`, "
                f"but shape {tuple(value.shape)} has strides {value.stride()}"
            )
    if all(grid):
        launch_triton(kernel, grid, *args, enable_fp_fusion=False, **kwargs)


def empty(beside: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=beside.device)


def row_warps(width: int) -> int:
    """Warps for a program that holds one row: eight channels a thread, or more in the widest rows."""
    return min(max(triton.next_power_of_2(width) // 256, 1), 16)
