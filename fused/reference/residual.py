"""The dense family's single residual stream, what may surround a sublayer, and its MLP's activation."""

import torch
from torch import Tensor

from ..types import SWIGLU, Convolution, Gating, Norm, Readers, Sandwich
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
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Lays out [anchor, noise, ...] for each request, from their embeddings [B, H] and [H] times `scale`.

    Returns activation [R, H] before and after `norm`, and the rows' positions [R], clamped to
    `last_position` [1].
    """
    rows, positions = block_rows(anchor_rows, noise_row, lasts, last_position, depth)
    embedded = (rows.float() * scale).to(dtype)
    return embedded, rms_norm(embedded, norm, dtype), positions


def add_and_norm(
    residual: Tensor,
    output: Tensor,
    scales: Tensor | None,
    norm: Norm,
    readers: Readers = (),
    finish: Sandwich | Convolution | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds a sublayer's fp32 output [R, H], times its rows' `scales` [R]. Gives the sum, raw and normed."""
    dtype = residual.dtype
    total = residual + finished(output, scales, finish, dtype)
    if isinstance(finish, Sandwich) and finish.scalar is not None:
        total = (total.float() * finish.scalar).to(dtype)
    return total, rms_norm(total, norm, dtype)


def finished(
    output: Tensor, scales: Tensor | None, finish: Sandwich | Convolution | None, dtype: torch.dtype
) -> Tensor:
    """What `add_and_norm` adds."""
    output = (output if scales is None else output * scales[:, None]).to(dtype)
    if isinstance(finish, Sandwich):
        return rms_norm(output, finish.norm, dtype)
    return _convolved(output, finish, 1) if finish else output


def convolve(x: Tensor, convolution: Convolution, readers: Readers = ()) -> Tensor:
    """Side 0, on activation [R, H]. `add_and_norm` applies side 1."""
    return _convolved(x, convolution, 0)


def _convolved(x: Tensor, convolution: Convolution, side: int) -> Tensor:
    (_, reach, hidden), depth = convolution.base.shape, convolution.depth
    groups = convolution.dynamic.shape[1] // (2 * reach)
    dynamic = convolution.dynamic.to(x.dtype).float().view(-1, depth, 2, reach, groups, 1)[:, :, side]
    base = convolution.base[side].view(reach, groups, hidden // groups)
    blocks = x.float().view(-1, depth, *base.shape[1:])
    total = torch.zeros_like(blocks)
    for back in range(min(reach, depth)):
        total[:, back:] += (base[back] + dynamic[:, back:, back]) * blocks[:, : depth - back]
    return total.view_as(x).to(x.dtype)


def swiglu(
    gate_and_up: Tensor, dtype: torch.dtype, readers: Readers = (), gating: Gating = SWIGLU
) -> tuple[Tensor, Tensor]:
    """fp32 [R, 2 I] to activation [R, I], for `readers`, and the power of two [R] that divided each row.

    Nothing bounds this product, and EXL3 takes fp16 input. The scale is 1 unless a row passes 16384.
    """
    gate, up = gate_and_up.to(dtype).float().chunk(2, 1)
    if gating.limit is not None:
        gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    if gating == SWIGLU:
        product = (torch.nn.functional.silu(gate) * up).to(dtype)
    else:
        opened = gate * (gate * (gating.linear + gating.cubic * gate * gate)).sigmoid()
        product = (opened * (up + gating.up_offset)).to(dtype)
    scales = ((127 + fp16_shift(product)) << 23).view(torch.float32)
    return (product / scales).to(dtype), scales[:, 0]
