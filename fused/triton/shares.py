"""Writes a row that products will read, and stages it for those that transform their input.

One program would be slow to transform a whole row. So while the card has room, several programs each compute
the row, by the same instructions, and then store and stage only their own share of it.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...exl3.backends.triton.backend import stage_input
from ...exl3.backends.triton.staging import stage_channels
from ..types import Readers
from .launching import launch, row_warps

_RESIDENT_WARPS = 32 * 82  # on an RTX 3090, at 64 registers a thread


def launch_rows(
    kernel: Any,
    out: Tensor,
    readers: Readers,
    *args: Any,
    num_warps: int | None = None,
    others: int = 0,
    fixed_run: int | None = None,
    **constants: Any,
) -> None:
    """Launches `kernel(out, stagings, *args, WIDTH, RUN, ...)` on a grid of (rows, others + shares).

    A row's first `others` programs have another job. RUN is the channels staged at a time: a block of one
    matrix for each warp. Kernels that need no whole row give a `fixed_run`, and get a program for each.
    """
    (rows, width), warps = out.shape, num_warps or row_warps(out.shape[1])
    stagings = stage_input(out, readers)
    matrices = max((staging.matrices.value for staging in stagings), default=1)
    run = fixed_run or 128 * max(warps // triton.next_power_of_2(matrices), 1)
    shares = triton.cdiv(width, run)
    if not fixed_run:
        shares = max(min(shares, _RESIDENT_WARPS // max(rows * warps, 1)), 1) if stagings else 1
    launch(
        kernel,
        (rows, others + shares),
        out,
        stagings,
        *args,
        WIDTH=width,
        RUN=run,
        num_warps=warps,
        **constants,
    )


@triton.jit
def own_channels(WIDTH: tl.constexpr, RUN: tl.constexpr, OTHERS: tl.constexpr = 0) -> tl.tuple:
    """Where this program's share starts and stops. The last may reach past the row."""
    RUNS: tl.constexpr = (WIDTH + RUN - 1) // RUN
    share, shares = tl.program_id(1) - OTHERS, tl.num_programs(1) - OTHERS
    return share * RUNS // shares * RUN, (share + 1) * RUNS // shares * RUN


@triton.jit
def store_own(row: tl.tensor, channels: tl.tensor, x: tl.tensor, own: tl.tuple, WIDTH: tl.constexpr) -> None:
    first, stop = own
    wanted = (channels >= first) & (channels < stop) & (channels < WIDTH)
    tl.store(row + channels, x.to(row.dtype.element_ty), wanted)


@triton.jit
def store_and_stage(
    out: tl.tensor, x: tl.tensor, own: tl.tuple, stagings: tl.tuple, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> None:
    """x is the whole row."""
    row = tl.program_id(0).to(tl.int64)
    store_own(out + row * WIDTH, tl.arange(0, x.shape[0]), x, own, WIDTH)
    stage_channels(stagings, out, own, WIDTH, RUN)
