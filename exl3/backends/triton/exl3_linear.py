"""Any number of trellises or codes in one launch, after another to transform an input that isn't staged."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...launch import launch_triton
from .arrivals import clear_counters, is_last
from .product import LAUNCH_OPTIONS, multiply_block, new_activations, product_options, product_plans
from .staging import Staging
from .table import BLOCK_START, ENTRY_SIZE, IN_START, OUT_FEATURES, OUT_START, Placed, Table, blocks
from .transforms import load_output, store_input

_PROGRAMS = 3 * 82  # resident at once on an RTX 3090. A constant, so that results don't depend on the card
_FEWEST_STEPS = 4  # blocks of inputs for a program, below which its start and finish outweigh its loop


class Exl3Products:
    def __init__(self, placed: Sequence[Placed], device: torch.device, dtype: torch.dtype) -> None:
        self._table = Table(placed, device, fit_fp16=True)
        self._parts = 2 if dtype == torch.float32 else 1
        self._in_features = placed[0].matrix.in_features
        self._in_blocks = blocks(self._in_features)
        self._widest = max(blocks(row.out_features) for row in self._table.rows)
        self._splits = max(1, min(_PROGRAMS // self._table.out_blocks, self._in_blocks // _FEWEST_STEPS))
        self._plans = product_plans("linear", self._table, self._parts)
        self._staged = WeakTensorKeyDictionary()
        self.nbytes = self._table.nbytes

    def stage(self, x: Tensor) -> Staging:
        """The caller's next launch must fill these buffers, and x must not change after it."""
        self._staged[x] = staging = self._new_staging(x)
        return staging

    def _new_staging(self, x: Tensor) -> Staging:
        table, matrices = self._table, len(self._table.rows)
        inputs = new_activations(matrices * len(x), self._in_blocks, self._parts, x.device)
        counters = table.out_blocks if self._splits > 1 else 0
        arrivals = torch.empty(triton.cdiv(len(x), 8), counters, dtype=torch.int32, device=x.device)
        return Staging(
            table.entries, *inputs, arrivals, *map(tl.constexpr, (counters, matrices, self._parts))
        )

    def write(self, x: Tensor, out: Tensor) -> None:
        table, rows, matrices = self._table, len(x), len(self._table.rows)
        staging = self._staged.get(x) or self._new_staging(x)
        shared = (*staging[:4], rows, self._in_blocks)
        if x not in self._staged:
            grid = (triton.cdiv(rows, 8), self._in_blocks, matrices)
            inputs = (staging.arrivals.shape[1], x, x.stride(0), self._in_features)
            launch_triton(exl3_input, grid, *shared, *inputs, PARTS=self._parts, **LAUNCH_OPTIONS)
        partials = torch.empty(
            self._splits, rows, table.out_blocks, 128, dtype=torch.float32, device=x.device
        )
        plan = self._plans.choose(rows)
        grid = (triton.cdiv(rows, 8 * plan.tiles) * self._widest, self._splits, matrices)
        options = product_options(table.formats, plan, self._parts)
        launch_triton(exl3_product, grid, *shared, table.out_blocks, partials, out, out.stride(0), **options)


@triton.jit(do_not_specialize=["rows", "in_blocks", "counters"])
def exl3_input(
    table: tl.tensor,
    activations: tl.tensor,
    scales: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    in_blocks: tl.tensor,
    counters: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    in_features: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """Grid: (tiles of 8 rows, input blocks, matrices). It also clears `arrivals` for the next launch."""
    tile, block, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    entry = table + matrix * ENTRY_SIZE
    row = tile.to(tl.int64) * 8 + tl.arange(0, 8)[:, None]
    channel = block * 128 + tl.arange(0, 128)[None, :]
    source = x + tl.load(entry + IN_START) + row * x_stride + channel
    values = tl.load(source, (row < rows) & (channel < in_features), 0.0).to(tl.float32)
    entries = entry + tl.zeros((8, 1), tl.int32)
    store_input(
        values, entries, block, activations, scales, matrix * rows + row, row < rows, in_blocks, PARTS
    )
    if matrix == 0:
        clear_counters(arrivals + tile.to(tl.int64) * counters, block * 128, counters, in_blocks * 128)


@triton.jit(do_not_specialize=["rows", "in_blocks", "out_blocks"])
def exl3_product(
    table: tl.tensor,
    activations: tl.tensor,
    scales: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    in_blocks: tl.tensor,
    out_blocks: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    FORMATS: tl.constexpr,
    TILES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Grid: (output blocks x groups of rows, splits of the inputs, matrices).

    The last split of a block to finish adds them all up, in an order that doesn't depend on which it is.
    No program waits for another.
    """
    groups = tl.cdiv(rows, 8 * TILES)  # neighbours in the grid, so that they share weights through L2
    block, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    split, splits, matrix = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    entry = table + matrix * ENTRY_SIZE
    out_features = tl.load(entry + OUT_FEATURES).to(tl.int32)
    if block * 128 >= out_features:
        return
    first_row = group.to(tl.int64) * (8 * TILES)
    count = tl.minimum(rows - group * (8 * TILES), 8 * TILES)
    line = matrix * rows + first_row
    source = (activations + line * PARTS * in_blocks * 128, scales + line * in_blocks, in_blocks)
    place = tl.load(entry + BLOCK_START) + block
    stride = out_blocks * 128
    split_stride = rows.to(tl.int64) * stride
    partials += first_row * stride + place * 128
    target = (partials + split * split_stride, stride)
    multiply_block(entry, block, (split, splits), source, target, count, FORMATS, TILES, PARTS)

    if splits == 1:
        tl.debug_barrier()  # this program's stores, by whichever thread, are now visible to it
    elif not is_last(arrivals + group.to(tl.int64) * out_blocks + place, splits):
        return
    channel = block * 128 + tl.arange(0, 128)[None, :]
    out += first_row * out_stride + tl.load(entry + OUT_START)
    entries = entry + tl.zeros((8, 1), tl.int32)
    for first in range(0, count, 8):
        row = first + tl.arange(0, 8)[:, None]
        result = load_output(partials + row * stride, split_stride, splits, entries, block, row < count)
        tl.store(out + row * out_stride + channel, result, (row < count) & (channel < out_features))
