"""A bank of experts in five launches, with the choice of experts left on the device.

A *slot* is one row's use of one expert, the shared one included. Slots are sorted by expert into *lines*, so
that an expert's rows are consecutive and one program can take up to 32 of them past its weights. The grids
cover every line; a program whose line doesn't lead such a group ends at once.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._interface import Expert
from .._launch import launch_triton
from ._inputs import check_choices, check_expert, check_input
from ._plans import Plan
from ._product import LAUNCH_OPTIONS, multiply_block, new_activations, product_options, product_plans
from ._table import ENTRY_SIZE, OUT_FEATURES, Placed, Table, blocks
from ._transforms import load_output, store_input

_STEPS = 10  # blocks of inputs for a program: short enough that the last few don't leave the card idle
_MOST_LINES = 65535  # CUDA's limit on a grid's last dimension
_EXPERT_SIZE = tl.constexpr(3 * ENTRY_SIZE.value)  # gate, up and down; the shared expert comes first
_DOWN = tl.constexpr(2)


class Bank:
    def __init__(
        self, routed: Iterable[Expert], shared: Expert, limit: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._hidden, self._limit = shared.gate.in_features, float(limit)
        self._table = Table(_matrices(chain([shared], routed), self._hidden), device, fit_fp16=True)
        self._inner_blocks = max(row.in_blocks for row in self._table.rows[2::3])
        self._parts = 2 if dtype == torch.float32 else 1
        self._plans = product_plans("experts", self._table, self._parts)
        self.nbytes = self._table.nbytes

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        check_input(x, self._hidden, self._table.entries.device)
        check_choices(x, expert_ids, weights)
        if len(x) + expert_ids.numel() > _MOST_LINES:
            raise ValueError(f"{len(x)} rows are too many for one call of an expert bank")
        out = torch.empty(len(x), self._hidden, dtype=torch.float32, device=x.device)
        if len(x):
            with torch.cuda.device_of(x):
                self._write(x, expert_ids, weights, out)
        return out

    def _write(self, x: Tensor, expert_ids: Tensor, weights: Tensor, out: Tensor) -> None:
        table, parts = self._table.entries, self._parts
        hidden_blocks, inner_blocks = blocks(self._hidden), self._inner_blocks
        rows, top_k = expert_ids.shape
        lines, tiling = rows * (top_k + 1), self._plans.choose(rows)
        plan = torch.empty(3, lines, dtype=torch.int32, device=x.device)

        inputs = new_activations(2 * lines, hidden_blocks, parts, x.device)
        grid = (triton.cdiv(lines, 8), hidden_blocks, 2)
        routing = (expert_ids, top_k, 8 * tiling.tiles, x, x.stride(0), self._hidden)
        launch_triton(
            expert_input, grid, table, plan, lines, *inputs, *routing, PARTS=parts, **LAUNCH_OPTIONS
        )
        partials = self._multiply(plan, inputs, range(2), inner_blocks, tiling)

        inputs = new_activations(lines, inner_blocks, parts, x.device)
        arguments = (table, plan, lines, *inputs, partials, len(partials), self._limit)
        launch_triton(expert_swiglu, (grid[0], inner_blocks), *arguments, PARTS=parts, **LAUNCH_OPTIONS)
        partials = self._multiply(plan, inputs, range(2, 3), hidden_blocks, tiling)

        sources = (table, plan, lines, partials, len(partials), weights, top_k)
        choices = triton.next_power_of_2(max(top_k + 1, 4))
        launch_triton(
            expert_output,
            (rows, hidden_blocks),
            *sources,
            out,
            self._hidden,
            CHOICES=choices,
            **LAUNCH_OPTIONS,
        )

    def _multiply(
        self, plan: Tensor, inputs: tuple[Tensor, Tensor], matrices: range, out_blocks: int, tiling: Plan
    ) -> Tensor:
        """Partial sums with these of each expert's matrices: [splits, matrices, lines, outputs]."""
        lines, in_blocks = plan.shape[1], inputs[1].shape[1]
        shape = (triton.cdiv(in_blocks, _STEPS), len(matrices), lines, out_blocks * 128)
        partials = torch.empty(shape, dtype=torch.float32, device=plan.device)
        launch_triton(
            expert_product,
            (out_blocks, len(partials) * len(matrices), lines),
            *(self._table.entries, plan, *inputs, partials, in_blocks, matrices.start, len(matrices)),
            **product_options(self._table.formats, tiling, self._parts),
        )
        return partials


def _matrices(experts: Iterable[Expert], hidden: int) -> Iterator[Placed]:
    for expert in experts:
        check_expert(expert, hidden)
        yield from map(Placed, expert)


@triton.jit
def _expert_of(expert_ids: tl.tensor, slot: tl.tensor, top_k: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The slot's place in the table. A row's last slot is the shared expert's."""
    row, choice = slot // (top_k + 1), slot % (top_k + 1)
    return tl.load(expert_ids + row * top_k + choice, live & (choice < top_k), -1).to(tl.int32) + 1


@triton.jit(do_not_specialize=["lines", "top_k", "group_size"])
def expert_input(
    table: tl.tensor,
    plan: tl.tensor,
    lines: tl.tensor,
    activations: tl.tensor,
    scales: tl.tensor,
    expert_ids: tl.tensor,
    top_k: tl.tensor,
    group_size: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    hidden: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """Grid: (tiles of 8 slots, input blocks, gate or up). Sorts the slots and transforms their inputs.

    plan: int32 [3, lines]. Each line's expert; the size of the group that it leads, or 0; each slot's line.
    """
    block, matrix = tl.program_id(1), tl.program_id(2)
    slot = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
    live = slot < lines
    expert = _expert_of(expert_ids, slot, top_k, live)
    lower, earlier, later = (tl.zeros((8, 32), tl.int32),) * 3
    for first in range(0, lines, 32):
        other_slot = first + tl.arange(0, 32)[None, :]
        exists = other_slot < lines
        other = _expert_of(expert_ids, other_slot, top_k, exists)
        lower += (exists & (other < expert)).to(tl.int32)
        earlier += (exists & (other == expert) & (other_slot < slot)).to(tl.int32)
        later += (exists & (other == expert) & (other_slot >= slot)).to(tl.int32)
    rank = tl.sum(earlier, 1, keep_dims=True)
    line = tl.sum(lower, 1, keep_dims=True) + rank
    if block + matrix == 0:
        count = tl.minimum(tl.sum(later, 1, keep_dims=True), group_size)
        tl.store(plan + line, expert, live)
        tl.store(plan + lines + line, tl.where(rank % group_size == 0, count, 0), live)
        tl.store(plan + 2 * lines + slot, line, live)

    channel = block * 128 + tl.arange(0, 128)[None, :]
    row = (slot // (top_k + 1)).to(tl.int64)
    values = tl.load(x + row * x_stride + channel, live & (channel < hidden), 0.0).to(tl.float32)
    entry = table + expert * _EXPERT_SIZE + matrix * ENTRY_SIZE
    store_input(
        values, entry, block, activations, scales, matrix * lines + line, live, tl.num_programs(1), PARTS
    )


@triton.jit(do_not_specialize=["in_blocks", "first_matrix", "matrices"])
def expert_product(
    table: tl.tensor,
    plan: tl.tensor,
    activations: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    in_blocks: tl.tensor,
    first_matrix: tl.tensor,
    matrices: tl.tensor,
    FORMATS: tl.constexpr,
    TILES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Grid: (output blocks, splits of the inputs x matrices, lines)."""
    block, line, lines = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    expert, count = tl.load(plan + line), tl.load(plan + lines + line)
    if count == 0:
        return
    split, matrix = tl.program_id(1) // matrices, tl.program_id(1) % matrices
    entry = table + expert * _EXPERT_SIZE + (first_matrix + matrix) * ENTRY_SIZE
    if block * 128 >= tl.load(entry + OUT_FEATURES):
        return
    first = (matrix * lines + line).to(tl.int64)
    source = (activations + first * PARTS * in_blocks * 128, scales + first * in_blocks, in_blocks)
    stride = tl.num_programs(0) * 128
    target = (partials + (tl.program_id(1).to(tl.int64) * lines + line) * stride + block * 128, stride)
    share = (split, tl.num_programs(1) // matrices)
    multiply_block(entry, block, share, source, target, count, FORMATS, TILES, PARTS)


@triton.jit(do_not_specialize=["lines", "splits"])
def expert_swiglu(
    table: tl.tensor,
    plan: tl.tensor,
    lines: tl.tensor,
    activations: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    limit: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """Grid: (tiles of 8 lines, inner blocks). From the sums of gate and up to the input of down."""
    block, inner_blocks = tl.program_id(1), tl.num_programs(1)
    line = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
    live = line < lines
    entry = table + tl.load(plan + line, live, 0) * _EXPERT_SIZE
    partials += (line.to(tl.int64) * inner_blocks + block) * 128
    matrix_stride = lines.to(tl.int64) * inner_blocks * 128
    gate = load_output(partials, 2 * matrix_stride, splits, entry, block, live)
    up = load_output(partials + matrix_stride, 2 * matrix_stride, splits, entry + ENTRY_SIZE, block, live)
    # These comparisons let NaN through, which tl.minimum wouldn't.
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    product = gate / (1.0 + tl.exp(-gate)) * up
    store_input(
        product, entry + _DOWN * ENTRY_SIZE, block, activations, scales, line, live, inner_blocks, PARTS
    )


@triton.jit(do_not_specialize=["lines", "splits", "top_k"])
def expert_output(
    table: tl.tensor,
    plan: tl.tensor,
    lines: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    weights: tl.tensor,
    top_k: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    CHOICES: tl.constexpr,
) -> None:
    """Grid: (rows, output blocks). The weighted sum of a row's slots."""
    row, block, out_blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    choice = tl.arange(0, CHOICES)[:, None]
    live = choice <= top_k
    line = tl.load(plan + 2 * lines + row * (top_k + 1) + choice, live, 0)
    entry = table + tl.load(plan + line) * _EXPERT_SIZE + _DOWN * ENTRY_SIZE
    partials += (line.to(tl.int64) * out_blocks + block) * 128
    results = load_output(partials, lines.to(tl.int64) * out_blocks * 128, splits, entry, block, live)
    results *= tl.load(weights + row * top_k + choice, choice < top_k, 1.0)
    channel = block * 128 + tl.arange(0, 128)
    tl.store(out + row.to(tl.int64) * hidden + channel, tl.sum(results, 0), channel < hidden)
