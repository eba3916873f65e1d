"""Any number of dense or FP8 matrices of one format, in one launch."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....launch import launch_triton
from ..kinds import BF16, FP8
from ..plans import Plan, Plans
from ..table import ENTRY_SIZE, IN_START, OUT_FEATURES, OUT_START, Placed, Table
from .narrow import multiply_narrow
from .wide import multiply_wide

_NARROW_STAGES = {16: (4, 3), 32: (3, 2)}  # by width: for two programs on a multiprocessor, and for four
# By width, the outputs from which it is the default. Narrower programs read the input more often, which pays
# only where there would be too few of them, or their last wave would leave much of an RTX 3090 idle.
_WIDE_FROM = {128: 4 * 82 * 128, 64: 4096, 32: 1024}


class PlainProducts:
    def __init__(self, placed: Sequence[Placed], device: torch.device, dtype: torch.dtype) -> None:
        self._table = Table(placed, device)
        [self._format] = self._table.formats
        self._in_features = placed[0].matrix.in_features
        self._widest = max(row.out_features for row in self._table.rows)
        self._in_bf16 = dtype == torch.bfloat16 and self._format in (FP8.value, BF16.value)
        self._aligned = math.gcd(16, *(row.in_start for row in self._table.rows))
        self._plans = Plans(
            f"linear {'bf16' if self._in_bf16 else 'fp32'}: {self._table.shape}", self._candidates
        )
        self.nbytes = self._table.nbytes

    def write(self, x: Tensor, out: Tensor) -> None:
        plan = self._plans.choose(len(x))
        groups = triton.cdiv(len(x), 8 * plan.tiles)
        # The wide loop multiplies all that it has room for, so it gets no more room than the rows need.
        tiles = 2 * triton.cdiv(len(x), 16 * groups) if plan.wide else plan.tiles
        # fp32 inputs are rounded on their way, which takes registers: more warps each hold fewer of them.
        is_rounded = x.element_size() > 2
        launch_triton(
            plain_product,
            (groups * triton.cdiv(self._widest, plan.width), len(self._table.rows)),
            *(self._table.entries, x, x.stride(0), self._in_features, out, out.stride(0), len(x)),
            KIND=self._format,
            IN_BF16=self._in_bf16,
            ALIGNED=self._aligned,
            WIDE=plan.wide,
            TILES=tiles,
            WIDTH=plan.width,
            num_warps=max(plan.warps, 8) if is_rounded and plan.wide else plan.warps,
            num_stages=1 if is_rounded else plan.stages,
            maxnreg=plan.registers or None,
            enable_fp_fusion=False,
        )

    def _candidates(self, rows: int) -> list[Plan]:
        outputs, is_fp8 = 128 * self._table.out_blocks, self._format == FP8.value
        widths = [32] if is_fp8 else [16, 32] if outputs < 4096 else [32, 16]
        if not self._in_bf16:
            return [Plan(1, width=width, stages=1 if is_fp8 else 2) for width in widths]

        def narrow(tiles: int, fewer_stages: bool = False) -> list[Plan]:
            """The FP8 loop fetches ahead by itself."""
            return [Plan(tiles, 0, w, 1 if is_fp8 else _NARROW_STAGES[w][fewer_stages]) for w in widths]

        def wide(tiles: int, width: int) -> Plan:
            """A thread has the registers for 64 sums, and as many totals."""
            registers = 255 if is_fp8 else 0  # left to itself, ptxas spills a few to fit another program
            warps, stages = max(4, tiles * width // 256), 3 if tiles * width > 512 else 4
            return Plan(tiles, registers, width, stages, warps, wide=True)

        if rows <= 8:
            return [*narrow(1), *narrow(1, fewer_stages=True)]
        if rows <= 32:
            return [narrow(4)[0], *narrow(rows // 8), wide(rows // 8, 64)]
        tiles = min(rows // 8, 16)
        fitting = [wide(tiles, width) for width, least in _WIDE_FROM.items() if outputs >= least]
        if not fitting:
            return [*narrow(4), wide(4, 32)]
        return [
            *fitting[:2],
            wide(tiles // 2, min(2 * fitting[0].width, 128)),
            wide(tiles // 2, fitting[0].width),
        ]


@triton.jit(do_not_specialize=["rows", "out_stride"])
def plain_product(
    table: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    in_features: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    KIND: tl.constexpr,
    IN_BF16: tl.constexpr,
    ALIGNED: tl.constexpr,
    WIDE: tl.constexpr,
    TILES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Grid: (runs of WIDTH outputs x groups of TILES tiles of 8 rows, matrices)."""
    groups = tl.cdiv(rows, 8 * TILES)
    first_output, first_row = tl.program_id(0) // groups * WIDTH, tl.program_id(0) % groups * (8 * TILES)
    entry = table + tl.program_id(1) * ENTRY_SIZE
    out_features = tl.load(entry + OUT_FEATURES)
    if first_output >= out_features:
        return
    x += tl.multiple_of(tl.load(entry + IN_START), ALIGNED) + first_row.to(tl.int64) * x_stride
    source = (x, tl.cast(x_stride, tl.int64), rows - first_row, in_features)
    if WIDE:
        sums = multiply_wide(entry, first_output.to(tl.int64), source, KIND, TILES // 2, WIDTH)
    else:
        sums = multiply_narrow(entry, first_output.to(tl.int64), source, KIND, IN_BF16, TILES, WIDTH)

    output = first_output + tl.arange(0, WIDTH)[None, :]
    out += tl.load(entry + OUT_START) + output
    for index in tl.static_range(len(sums)):
        row = first_row + index * sums[0].shape[0] + tl.arange(0, sums[0].shape[0])[:, None]
        tl.store(out + row.to(tl.int64) * out_stride, sums[index], (row < rows) & (output < out_features))
