"""Lets the kernel that writes a product's input also *stage* it, which saves the product its first launch.

The writer's launcher asks `stage_input` for buffers, and its kernel fills them with `stage_channels`. The
product knows a staged input by the tensor's identity, so a copy or a view of it is transformed as usual, to
the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .arrivals import clear_counters
from .table import ENTRY_SIZE
from .transforms import store_input


class Staging(NamedTuple):
    """One call's buffers, as a kernel argument."""

    table: Tensor
    activations: Tensor  # and `scales`: as `store_input` fills them, with a line for each (matrix, row)
    scales: Tensor
    arrivals: Tensor  # int32 [tiles of 8 rows, counters], which must start at 0
    counters: tl.constexpr
    matrices: tl.constexpr
    parts: tl.constexpr


@triton.jit
def stage_channels(
    stagings: tl.tuple, x: tl.tensor, own: tl.tuple, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> None:
    """Stages the channels from own[0] to own[1] of a row of x [rows, WIDTH], in runs of whole blocks.

    The grid's first axis is the rows. This program must have stored those channels itself. It then reads
    nothing that another writes, and writes only its own blocks; counters go with a tile's very first block.
    """
    if len(stagings) > 0:
        tl.debug_barrier()  # its stores, by whichever thread, are now visible to it
    for index in tl.static_range(len(stagings)):
        _stage(stagings[index], x, own, WIDTH, RUN)


@triton.jit
def _stage(staging: tl.tuple, x: tl.tensor, own: tl.tuple, WIDTH: tl.constexpr, RUN: tl.constexpr) -> None:
    IN_BLOCKS: tl.constexpr = (WIDTH + 127) // 128
    MATRICES: tl.constexpr = triton.next_power_of_2(staging.matrices)
    first, stop = own
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    item = tl.arange(0, RUN // 128 * MATRICES)[:, None]  # [block, matrix]
    matrix = item % MATRICES
    entry = staging.table + tl.minimum(matrix, staging.matrices - 1) * ENTRY_SIZE
    for start in range(first, stop, RUN):
        block = start // 128 + item // MATRICES
        channel = block * 128 + tl.arange(0, 128)[None, :]
        values = tl.load(x + row * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
        line, live = matrix * rows + row, (matrix < staging.matrices) & (block < IN_BLOCKS)
        store_input(
            values, entry, block, staging.activations, staging.scales, line, live, IN_BLOCKS, staging.parts
        )
    if first + row % 8 == 0:
        clear_counters(staging.arrivals + row // 8 * staging.counters, 0, staging.counters, 128)
