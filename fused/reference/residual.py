"""The dense family's single residual stream, and its MLP's activation."""

import torch
from torch import Tensor

from ..types import Norm, Readers
from .block import block_rows
from .norms import fp16_shift, rms_norm


def embed_block(
    anchor_rows: Tensor,
    noise_row: Tensor,
    lasts: Tensor,
    last_position: Tensor,
    depth: int,
    norm: Norm,
    dtype: torch.dtype,
    readers: Readers = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Lays out [anchor, noise, ...] for each request, from their embeddings [B, H] and [H].

    Returns activation [R, H] before and after `norm`, and the rows' positions [R], clamped to
    `last_position` [1].
    """
    rows, positions = block_rows(anchor_rows, noise_row, lasts, last_position, depth)
    embedded = rows.to(dtype)
    return embedded, rms_norm(embedded, norm, dtype), positions


def add_and_norm(
    residual: Tensor, output: Tensor, scales: Tensor | None, norm: Norm, readers: Readers = ()
) -> tuple[Tensor, Tensor]:
    """Adds a sublayer's fp32 output [R, H], times its rows' `scales` [R]. Gives the sum, raw and normed."""
    dtype = residual.dtype
    output = output if scales is None else output * scales[:, None]
    total = residual + output.to(dtype)
    return total, rms_norm(total, norm, dtype)


def swiglu(gate_and_up: Tensor, dtype: torch.dtype, readers: Readers = ()) -> tuple[Tensor, Tensor]:
    """fp32 [R, 2 I] to activation [R, I], for `readers`, and the power of two [R] that divided each row.

    Nothing bounds this product, and EXL3 takes fp16 input. The scale is 1 unless a row passes 16384.
    """
    gate, up = gate_and_up.to(dtype).float().chunk(2, 1)
    product = (torch.nn.functional.silu(gate) * up).to(dtype)
    scales = ((127 + fp16_shift(product)) << 23).view(torch.float32)
    return (product / scales).to(dtype), scales[:, 0]
