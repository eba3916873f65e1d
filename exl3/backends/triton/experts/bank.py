"""A bank of experts in three launches, with the choice of experts left on the device.

The first is in `_expert_inputs`, and a router's kernel may do it instead. The second multiplies by gate and
up, and the third by down. In both, the last program to add to a block of outputs finishes that block, in an
order that doesn't depend on which program it is.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ....interface import Expert
from ....launch import launch_triton
from ..arrivals import is_last
from ..inputs import check_choices, check_expert, check_input
from ..product import LAUNCH_OPTIONS, multiply_block, new_activations, product_options, product_plans
from ..table import ENTRY_SIZE, OUT_FEATURES, Placed, Table, blocks
from ..transforms import load_output, store_input
from .inputs import EXPERT_SIZE, SlotStaging, expert_input

_STEPS = 10  # blocks of inputs for a program: short enough that the last few don't leave the card idle
_MOST_LINES = 65535  # within CUDA's limit on a grid's last dimension, however they are grouped
_SORTING_PROGRAMS = 8 * 82  # resident at once on an RTX 3090. Each repeats the sort, so more would only cost
_DOWN = tl.constexpr(2)


class StagedSlots(NamedTuple):
    """The arguments of `stage_slots` for one call."""

    staging: SlotStaging
    rows: int
    top_k: int
    group_size: int
    most_groups: int
    counters: int
    x: Tensor
    x_stride: int

    @property
    def programs(self) -> int:
        tiles = triton.cdiv(len(self.staging.slots), 8)
        return 1 + tiles * max(1, min(2 * blocks(self.x.shape[1]), _SORTING_PROGRAMS // tiles))


class Bank:
    def __init__(
        self, routed: Iterable[Expert], shared: Expert, limit: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._hidden, self._limit = shared.gate.in_features, float(limit)
        self._table = Table(_matrices(chain([shared], routed), self._hidden), device, fit_fp16=True)
        self._inner_blocks = max(row.in_blocks for row in self._table.rows[2::3])
        self._parts = 2 if dtype == torch.float32 else 1
        self._plans = product_plans("experts", self._table, self._parts)
        self._staged = WeakTensorKeyDictionary()
        self.routed_experts = len(self._table.rows) // 3 - 1
        self.nbytes = self._table.nbytes

    def new_slots(self, x: Tensor, top_k: int, group_size: int) -> StagedSlots:
        check_input(x, self._hidden, self._table.entries.device)
        rows, hidden_blocks = len(x), blocks(self._hidden)
        # Every expert in use has one group, and another for each `group_size` of its further lines.
        used = min(self.routed_experts, rows * top_k)
        routed_groups = used + (rows * top_k - used) // group_size
        lines, most_groups = rows * (top_k + 1), routed_groups + triton.cdiv(rows, group_size)
        counters = most_groups * self._inner_blocks + rows * hidden_blocks
        staging = SlotStaging(
            self._table.entries,
            x.new_empty(most_groups, 3, dtype=torch.int32),
            x.new_empty(lines, 3, dtype=torch.int32),
            x.new_empty(counters, dtype=torch.int32),
            *new_activations(2 * lines, hidden_blocks, self._parts, x.device),
            experts=tl.constexpr(triton.next_power_of_2(self.routed_experts + 1)),
            hidden=tl.constexpr(self._hidden),
            parts=tl.constexpr(self._parts),
        )
        return StagedSlots(staging, rows, top_k, group_size, most_groups, counters, x, x.stride(0))

    def expect(self, expert_ids: Tensor, staged: StagedSlots) -> None:
        """Notes that `stage_slots` has been launched for these ids. Neither they nor x may change."""
        self._staged[expert_ids] = staged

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
        (rows, top_k), plan = expert_ids.shape, self._plans.choose(len(x))
        staged = self._staged.get(expert_ids)
        if staged is None or staged.x is not x or staged.group_size > 8 * plan.tiles:
            staged = self.new_slots(x, top_k, 8 * plan.tiles)
            launch_triton(expert_input, (staged.programs,), *staged, expert_ids, **LAUNCH_OPTIONS)
        staging, lines = staged.staging, rows * (top_k + 1)
        inner = new_activations(lines, self._inner_blocks, self._parts, x.device)
        gate_and_up = (staging.activations, staging.scales), 2, self._inner_blocks, 0
        down = inner, 1, blocks(self._hidden), staged.most_groups * self._inner_blocks
        for inputs, matrices, out_blocks, first_counter in (gate_and_up, down):
            in_blocks = inputs[1].shape[1]
            partials = out.new_empty(triton.cdiv(in_blocks, _STEPS) * matrices, lines, out_blocks * 128)
            launch_triton(
                expert_product,
                (out_blocks, len(partials), staged.most_groups),
                *(*staging[:4], first_counter, *inputs, partials, lines, in_blocks, matrices),
                *(*inner, self._limit, weights, top_k, out, self._hidden),
                CHOICES=triton.next_power_of_2(max(top_k + 1, 4)),
                **product_options(self._table.formats, plan, self._parts),
            )


def _matrices(experts: Iterable[Expert], hidden: int) -> Iterator[Placed]:
    for expert in experts:
        check_expert(expert, hidden)
        yield from map(Placed, expert)


@triton.jit(do_not_specialize=["first_counter", "lines", "in_blocks", "matrices", "top_k", "hidden"])
def expert_product(
    table: tl.tensor,
    groups: tl.tensor,
    slots: tl.tensor,
    arrivals: tl.tensor,
    first_counter: tl.tensor,
    activations: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    lines: tl.tensor,
    in_blocks: tl.tensor,
    matrices: tl.tensor,
    inner_activations: tl.tensor,
    inner_scales: tl.tensor,
    limit: tl.tensor,
    weights: tl.tensor,
    top_k: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    CHOICES: tl.constexpr,
    FORMATS: tl.constexpr,
    TILES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Grid: (output blocks, splits of the inputs x matrices, groups). `matrices` is 2, or 1 for down.

    partials: fp32 [splits, matrices, lines, outputs]. One kernel serves both, so its loops compile once.
    """
    block, out_blocks, group = tl.program_id(0), tl.num_programs(0), tl.program_id(2)
    expert, line = tl.load(groups + 3 * group), tl.load(groups + 3 * group + 1)
    count = tl.load(groups + 3 * group + 2)
    if count == 0:
        return
    split, matrix = tl.program_id(1) // matrices, tl.program_id(1) % matrices
    gate = table + expert * EXPERT_SIZE
    entry = gate + tl.where(matrices == 1, _DOWN, matrix) * ENTRY_SIZE
    if block * 128 >= tl.load(entry + OUT_FEATURES):  # all of this block's programs leave, or none
        return
    first = (matrix * lines + line).to(tl.int64)
    source = (activations + first * PARTS * in_blocks * 128, scales + first * in_blocks, in_blocks)
    stride, splits = out_blocks * 128, tl.num_programs(1) // matrices
    target = (partials + (tl.program_id(1).to(tl.int64) * lines + line) * stride + block * 128, stride)
    multiply_block(entry, block, (split, splits), source, target, count, FORMATS, TILES, PARTS)

    sums = (partials + block * 128, stride, lines.to(tl.int64) * stride, splits)
    counters = arrivals + first_counter + block
    if matrices == 2:
        if is_last(counters + group * out_blocks, 2 * splits):
            _finish_swiglu(gate, sums, line, count, limit, inner_activations, inner_scales, PARTS)
    else:
        # A row's block is complete once every split of each of its slots has arrived. A thread counts a row.
        member = tl.arange(0, 128)
        row = tl.load(slots + 3 * (line + member) + 2, member < count, 0)
        completes = is_last(counters + row * out_blocks, (top_k + 1) * splits, member < count)
        order = tl.cumsum((completes & (member < count)).to(tl.int32))
        for finished in range(tl.max(order)):
            its_row = tl.load(slots + 3 * (line + tl.sum((order <= finished).to(tl.int32))) + 2)
            _finish_row(table, sums, slots, its_row, weights, top_k, out, hidden, CHOICES)


@triton.jit
def _finish_swiglu(
    gate_entry: tl.tensor,
    sums: tl.tuple,
    first_line: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    activations: tl.tensor,
    scales: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """From a group's sums with gate and up, for this program's block, to the input of down."""
    partials, stride, plane, splits = sums
    block, entry = tl.program_id(0), gate_entry + tl.zeros((8, 1), tl.int32)
    for first in range(0, count, 8):
        member = first + tl.arange(0, 8)[:, None]
        line, live = first_line + member, member < count
        source = partials + line.to(tl.int64) * stride
        gate = load_output(source, 2 * plane, splits, entry, block, live)
        up = load_output(source + plane, 2 * plane, splits, entry + ENTRY_SIZE, block, live)
        # These comparisons let NaN through, which tl.minimum wouldn't.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        product, down = gate / (1.0 + tl.exp(-gate)) * up, entry + _DOWN * ENTRY_SIZE
        store_input(product, down, block, activations, scales, line, live, tl.num_programs(0), PARTS)


@triton.jit
def _finish_row(
    table: tl.tensor,
    sums: tl.tuple,
    slots: tl.tensor,
    row: tl.tensor,
    weights: tl.tensor,
    top_k: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    CHOICES: tl.constexpr,
) -> None:
    """The weighted sum of a row's slots, for this program's block."""
    partials, stride, plane, splits = sums
    block, choice = tl.program_id(0), tl.arange(0, CHOICES)[:, None]
    slot, live = slots + 3 * (row * (top_k + 1) + choice), choice <= top_k
    entry = table + tl.load(slot, live, 0) * EXPERT_SIZE + _DOWN * ENTRY_SIZE
    source = partials + tl.load(slot + 1, live, 0).to(tl.int64) * stride
    results = load_output(source, plane, splits, entry, block, live)
    results *= tl.load(weights + row * top_k + choice, choice < top_k, 1.0)
    for level in tl.static_range(16):  # in pairs, because the order of a longer sum is the compiler's
        if CHOICES >> level > 1:
            results = tl.sum(tl.reshape(results, (2, CHOICES >> level + 1, 128)), 0)
    channel = block * 128 + tl.arange(0, 128)[None, :]
    tl.store(out + row.to(tl.int64) * hidden + channel, results, channel < hidden)
