"""Hyper-connections: the block's residual streams, and how sublayers read and write them."""

import torch
from torch import Tensor

from ..types import MixSite, Norm, Readers, Streams
from .block import block_rows
from .norms import rms_norm


def open_block(
    anchor_rows: Tensor,
    noise_row: Tensor,
    lasts: Tensor,
    last_position: Tensor,
    depth: int,
    copies: int,
    dtype: torch.dtype,
) -> tuple[Streams, Tensor, Tensor]:
    """Lays out [anchor, noise, ...] for each request, from their embeddings [B, H] and [H].

    Returns the streams, a zero sublayer output (fp32 [R, H]) and the rows' positions [R], clamped to
    `last_position` [1]. The mixes pass the streams through and select copy 0, so the first sublayer
    is entered like any other.
    """
    rows, positions = block_rows(anchor_rows, noise_row, lasts, last_position, depth)
    embedded = rows.to(dtype)
    combine = torch.eye(copies, dtype=torch.float32, device=lasts.device).repeat(len(embedded), 1, 1)
    pre = combine[:, 0].contiguous()
    streams = Streams(embedded[:, None].repeat(1, copies, 1), pre, torch.zeros_like(pre), combine)
    return streams, torch.zeros_like(embedded, dtype=torch.float32), positions


def enter_sublayer(
    streams: Streams, output: Tensor, site: MixSite, norm: Norm, carry: bool = True, readers: Readers = ()
) -> tuple[Streams, Tensor]:
    """Joins the last sublayer's fp32 output [R, H] to the streams, and gives the next one's input.

    With `carry` the last site's pre collapses the streams, and without it this site's own.
    """
    values = _join(streams, output)
    entered = Streams(values, *_mixes(values, site, norm.eps))
    return entered, rms_norm(_collapse(values, streams.pre if carry else entered.pre), norm, values.dtype)


def close_block(
    streams: Streams,
    output: Tensor,
    norm: Norm,
    depth: int,
    n_out: int,
    site: MixSite | None = None,
    readers: Readers = (),
) -> tuple[Tensor, Tensor]:
    """Joins the last output, and gives each request's first n_out states before and after the norm.

    The last site's pre collapses the streams, unless there is a `site`: one with only the rows for a pre.
    """
    values, pre = _join(streams, output), streams.pre
    if site is not None:
        pre = (_scores(values, site, norm.eps) * site.scale + site.base).sigmoid() + site.floor
    hidden = _collapse(values, pre).unflatten(0, (-1, depth))[:, :n_out].flatten(0, 1).contiguous()
    return hidden, rms_norm(hidden, norm, hidden.dtype)


def _join(streams: Streams, output: Tensor) -> Tensor:
    dtype = streams.values.dtype
    spread = streams.post[:, :, None] * output.to(dtype).float()[:, None]
    return (spread + (streams.combine[..., None] * streams.values.float()[:, :, None]).sum(1)).to(dtype)


def _collapse(values: Tensor, pre: Tensor) -> Tensor:
    return (pre[:, :, None] * values.float()).sum(1).to(values.dtype)


def _scores(values: Tensor, site: MixSite, eps: float) -> Tensor:
    flat = values.flatten(1).float()
    return (flat @ site.fn.T) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)


def _mixes(values: Tensor, site: MixSite, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    copies = values.shape[1]
    sizes = [copies, copies, copies * copies]
    scores = _scores(values, site, eps)
    pre, post, combine = (
        part * site.scale[index] + base
        for index, (part, base) in enumerate(zip(scores.split(sizes, 1), site.base.split(sizes), strict=True))
    )
    combine = combine.unflatten(1, (copies, copies)).softmax(2) + site.floor
    for step in range(2 * site.sinkhorn_iterations - 1):  # columns first, then rows and columns in turn
        combine = combine / (combine.sum(1 + step % 2, keepdim=True) + site.floor)
    return pre.sigmoid() + site.floor, 2 * post.sigmoid(), combine
