"""An expert bank's first step: sort the rows' choices by expert, and transform their inputs.

A *slot* is one row's use of one expert, the shared one included. Slots are sorted by expert into *lines*, and
an expert's lines are cut into *groups*, each of which one program takes past the weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..arrivals import clear_counters
from ..table import ENTRY_SIZE
from ..transforms import store_input

EXPERT_SIZE = tl.constexpr(3 * ENTRY_SIZE.value)  # gate, up and down; the shared expert comes first
_FEW_LINES = tl.constexpr(2)  # of a short group


class SlotStaging(NamedTuple):
    """One call's buffers, as a kernel argument."""

    table: Tensor
    groups: Tensor  # int32 [most groups, 3]: the expert, the first line, and how many lines, or 0 if spare
    slots: Tensor  # int32 [lines, 3]: that slot's expert and line, and that line's row
    arrivals: Tensor  # int32 [counters]
    activations: Tensor  # and `scales`: as `store_input` fills them, for gate's lines and then for up's
    scales: Tensor
    experts: tl.constexpr  # with the shared one, rounded up to a power of two
    hidden: tl.constexpr
    parts: tl.constexpr


@triton.jit(do_not_specialize=["rows", "top_k", "group_size", "most_groups", "counters"])
def expert_input(
    staging: tl.tuple,
    rows: tl.tensor,
    top_k: tl.tensor,
    group_size: tl.tensor,
    most_groups: tl.tensor,
    counters: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    expert_ids: tl.tensor,
) -> None:
    stage_slots(staging, (rows, top_k, group_size, most_groups, counters), x, x_stride, expert_ids)


@triton.jit
def stage_slots(
    staging: tl.tuple, sizes: tl.tuple, x: tl.tensor, x_stride: tl.tensor, expert_ids: tl.tensor
) -> None:
    """Grid: (1 + tiles of 8 slots x shares of their blocks). The first program lists the groups.

    Each program finds its lines from the ids alone, so none reads what another writes.
    """
    rows, top_k, group_size, most_groups, counters = sizes
    if tl.program_id(0) == 0:
        clear_counters(staging.arrivals, 0, counters, 128)
        _list_groups(staging.groups, most_groups, group_size, expert_ids, top_k, rows, staging.experts)
    else:
        _transform_slots(staging, x, x_stride, expert_ids, top_k, rows * (top_k + 1))


@triton.jit
def _expert_of(expert_ids: tl.tensor, slot: tl.tensor, top_k: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The slot's place in the table. A row's last slot is the shared expert's."""
    row, choice = slot // (top_k + 1), slot % (top_k + 1)
    return tl.load(expert_ids + row * top_k + choice, live & (choice < top_k), -1).to(tl.int32) + 1


@triton.jit
def _list_groups(
    groups: tl.tensor,
    most_groups: tl.tensor,
    group_size: tl.tensor,
    expert_ids: tl.tensor,
    top_k: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    """Programs start in about this order, so the long groups come first and the spare places last."""
    expert = tl.arange(0, EXPERTS)
    count = tl.where(expert == 0, rows, 0)
    for first in range(0, rows * top_k, 16):
        for offset in tl.static_range(16):  # every thread reads every id, so that none need compare notes
            chosen = tl.load(expert_ids + first + offset, first + offset < rows * top_k, -2)
            count += (chosen.to(tl.int32) + 1 == expert).to(tl.int32)
    line = tl.cumsum(count) - count
    # Long groups are counted in the high half, and short ones in the low.
    tally = tl.where(count > _FEW_LINES, tl.cdiv(count, group_size) << 16, tl.minimum(count, 1))
    earlier, total = tl.cumsum(tally) - tally, tl.sum(tally)
    place = tl.where(count > _FEW_LINES, earlier >> 16, (total >> 16) + (earlier & 0xFFFF))
    for taken in range(0, tl.max(count), group_size):
        group = groups + 3 * (place + taken // group_size)
        tl.store(group, expert, taken < count)
        tl.store(group + 1, line + taken, taken < count)
        tl.store(group + 2, tl.minimum(count - taken, group_size), taken < count)
    for first in range((total >> 16) + (total & 0xFFFF), most_groups, 128):
        spare = first + tl.arange(0, 128)
        tl.store(groups + 3 * spare + 2, 0, spare < most_groups)


@triton.jit
def _transform_slots(
    staging: tl.tuple,
    x: tl.tensor,
    x_stride: tl.tensor,
    expert_ids: tl.tensor,
    top_k: tl.tensor,
    lines: tl.tensor,
) -> None:
    IN_BLOCKS: tl.constexpr = (staging.hidden + 127) // 128
    tiles = tl.cdiv(lines, 8)
    share, shares = (tl.program_id(0) - 1) // tiles, (tl.num_programs(0) - 1) // tiles
    slot = (tl.program_id(0) - 1) % tiles * 8 + tl.arange(0, 8)[:, None]
    live, row = slot < lines, slot // (top_k + 1)
    expert = _expert_of(expert_ids, slot, top_k, live)
    before = tl.zeros((8, 32), tl.int32)
    for first in range(0, lines, 32):
        other_slot = first + tl.arange(0, 32)[None, :]
        other = _expert_of(expert_ids, other_slot, top_k, other_slot < lines)
        precedes = (other < expert) | ((other == expert) & (other_slot < slot))
        before += (precedes & (other_slot < lines)).to(tl.int32)
    line = tl.sum(before, 1, keep_dims=True)
    if share == 0:
        tl.store(staging.slots + 3 * slot, expert, live)
        tl.store(staging.slots + 3 * slot + 1, line, live)
        tl.store(staging.slots + 3 * line + 2, row, live)

    for item in range(share, 2 * IN_BLOCKS, shares):
        block, matrix = item // 2, item % 2
        channel = block * 128 + tl.arange(0, 128)[None, :]
        values = tl.load(x + row.to(tl.int64) * x_stride + channel, live & (channel < staging.hidden), 0.0)
        store_input(
            values.to(tl.float32),
            staging.table + expert * EXPERT_SIZE + matrix * ENTRY_SIZE,
            block,
            staging.activations,
            staging.scales,
            matrix * lines + line,
            live,
            IN_BLOCKS,
            staging.parts,
        )
