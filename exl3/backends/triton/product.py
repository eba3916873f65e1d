"""The inner loop: 128 outputs of one matrix, over a share of its inputs, for a few tiles of rows.

Rows go through the tensor cores in tiles of 8, all fed by one decoding of the weights. Every tile runs the
same instructions, so a row's bits depend on neither the number of rows nor its place among them.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.trellis import CODEBOOKS
from .codebooks import INLINE_PTX, SPARES_REGISTERS
from .codes import decode_codes, load_codes
from .kinds import BF16, FP8, FP32, SCALED_FP8, run_words, scale_words
from .plans import Plan, Plans
from .table import FACTOR, FORMAT, IN_BLOCKS, Table, weights_of
from .transforms import power_of_two
from .trellis import as_operand, decode_runs, from_result_order, load_inputs, load_runs, to_operand_order

# Without fusion, the compiler can't round differently in two specialisations. The loop prefetches by itself.
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": False}
_MUL1 = tl.constexpr(CODEBOOKS.index("mul1"))


def product_plans(kernel: str, table: Table, parts: int) -> Plans:
    """For a kernel that calls `multiply_block` on this table's matrices."""
    return Plans(f"{kernel} x{parts}: {table.shape}", partial(_candidates, table.formats, parts))


def product_options(formats: tuple[int, ...], plan: Plan, parts: int) -> dict[str, object]:
    """The constants and options of a kernel that calls `multiply_block`."""
    cap = {"maxnreg": plan.registers} if plan.registers else {}
    return {"FORMATS": formats, "TILES": plan.tiles, "PARTS": parts, **LAUNCH_OPTIONS, **cap}


def _candidates(formats: tuple[int, ...], parts: int, rows: int) -> list[Plan]:
    """Fewer tiles decode the weights more often, and leave room for more programs."""
    if parts > 1 and any(SCALED_FP8.value <= kind < BF16.value for kind in formats):
        return [Plan(1, 255)]  # decoding the remainders too leaves no registers for a second tile
    if parts > 1 or max(formats) >= BF16.value:
        return [Plan(1)] if rows <= 8 else [Plan(4), Plan(1)]
    # 96 registers leave room for five programs on a multiprocessor, 128 for four and 168 for three.
    words, roomy = max(map(run_words, formats)), any(map(_is_roomy, formats))
    is_light = words <= 10 and max(formats) < SCALED_FP8.value  # scale words take registers too
    one, two = Plan(1, 128 if is_light else 168), Plan(2, 255 if roomy or words > 10 else 168)
    four = Plan(4, 0 if roomy else 168)
    if rows <= 8:
        return [one, Plan(1, 96) if words <= 4 and not roomy and SPARES_REGISTERS else Plan(1, 255)]
    if rows <= 32:
        return [four, two, one, Plan(4)] if rows > 16 else [four, two, one]
    return [four, Plan(4), two, *([] if roomy else [Plan(8)])]


@triton.constexpr_function
def _is_roomy(kind: int) -> bool:
    """Whether four tiles get the registers to fetch early, at the cost of a program on each multiprocessor.

    Only mul1 at up to 6 bits stays within the limit without spilling.
    """
    return kind >> 5 != _MUL1.value or run_words(kind) > 12


def new_activations(lines: int, in_blocks: int, parts: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The buffers that `store_input` fills."""
    values = torch.empty(lines, parts, in_blocks, 128, dtype=torch.float16, device=device)
    return values, torch.empty(lines, in_blocks, dtype=torch.float32, device=device)


@triton.jit
def multiply_block(
    entry: tl.tensor,
    block: tl.tensor,
    share: tl.tuple,
    source: tl.tuple,
    target: tl.tuple,
    count: tl.tensor,
    FORMATS: tl.constexpr,
    TILES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Writes the partial sums of `count` consecutive rows.

    share: (split, splits). source: (activations, scales, in_blocks), at the first row.
    target: (partial sums at the first row and this block, their row stride).
    """
    if len(FORMATS) == 1:
        _multiply(entry, block, share, source, target, count, FORMATS[0], TILES, PARTS)
    else:
        stored = tl.load(entry + FORMAT)
        for i in tl.static_range(len(FORMATS)):
            if stored == FORMATS[i]:
                _multiply(entry, block, share, source, target, count, FORMATS[i], TILES, PARTS)


@triton.jit
def _multiply(
    entry: tl.tensor,
    block: tl.tensor,
    share: tl.tuple,
    source: tl.tuple,
    target: tl.tuple,
    count: tl.tensor,
    KIND: tl.constexpr,
    TILES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    split, splits = share
    steps = tl.load(entry + IN_BLOCKS).to(tl.int32)
    span = (split * steps // splits, (split + 1) * steps // splits, steps)
    sums = (tl.zeros((4, 32, 8), tl.float32),) * TILES
    if KIND < BF16:
        sums = _add_packed(sums, entry, block, span, source, count, KIND, PARTS)
    else:
        sums = _add_dense(sums, entry, block, span, source, count, KIND, PARTS)
    partials, stride = target
    for tile in tl.static_range(TILES):
        if tile == 0 or count > 8 * tile:
            row = 8 * tile + tl.arange(0, 8)[:, None]
            result = from_result_order(sums[tile])
            tl.store(partials + row * stride + tl.arange(0, 128)[None, :], result, row < count)


@triton.jit
def _add_packed(
    sums: tl.tuple,
    entry: tl.tensor,
    block: tl.tensor,
    span: tl.tuple,
    source: tl.tuple,
    count: tl.tensor,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tuple:
    WORDS: tl.constexpr = run_words(KIND)
    SIZE: tl.constexpr = 256 * WORDS + scale_words(KIND)  # of a block, with any scales
    # The next block is fetched before this one is decoded, unless both would take too many registers.
    EARLY: tl.constexpr = len(sums) <= 2 or WORDS <= 4 or _is_roomy(KIND)
    start, stop, steps = span
    matrix = weights_of(entry, KIND) + block.to(tl.int64) * steps * SIZE
    words = load_block(matrix + start * SIZE, KIND)
    first = _load_tile(source, start, 0, count, PARTS)
    for step in range(start, stop):
        following = tl.minimum(step + 1, stop - 1)
        upcoming = load_block(matrix + following * SIZE, KIND) if EARLY else words
        # Always true, but ptxas can't tell, and would otherwise put the loads off until halfway through.
        # Triton 3.6's ptxas would move them past the branch too, but for the fence.
        if step < steps:
            _fence()
            weights = decode_block(words, KIND)
            total = _add_product(sums[0], weights, first)
            if not EARLY:
                upcoming = load_block(matrix + following * SIZE, KIND)
            sums = _add_other_tiles(total, sums, weights, source, step, count, PARTS)
            if PARTS == 2 and KIND >= SCALED_FP8:
                weights = decode_codes(words, KIND, True)
                total = _add_product(sums[0], weights, first)
                sums = _add_other_tiles(total, sums, weights, source, step, count, PARTS)
        words, first = upcoming, _load_tile(source, following, 0, count, PARTS)
    return sums


@triton.jit
def _fence() -> None:
    """A warp's barrier. It costs next to nothing, and no compiler may move a load past it."""
    if INLINE_PTX:
        tl.inline_asm_elementwise("bar.warp.sync 0xffffffff;", "=r", [], tl.int32, False, 1)


@triton.jit
def load_block(block: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    return load_runs(block, run_words(KIND)) if KIND < FP8 else load_codes(block, KIND)


@triton.jit
def decode_block(words: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    return decode_runs(words, KIND >> 5, run_words(KIND)) if KIND < FP8 else decode_codes(words, KIND, False)


@triton.jit
def _add_dense(
    sums: tl.tuple,
    entry: tl.tensor,
    block: tl.tensor,
    span: tl.tuple,
    source: tl.tuple,
    count: tl.tensor,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tuple:
    """Dense experts, scaled into fp16 as their inputs are. `load_output` scales them back."""
    start, stop, steps = span
    exponent = (tl.load(entry + FACTOR).to(tl.int32) >> 23) - 127  # here the factor is a power of two
    output = block.to(tl.int64) * 128 + tl.arange(0, 128)[:, None]
    for step in range(start, stop):
        offsets = (output * steps + step) * 128 + tl.arange(0, 128)[None, :]
        exact = tl.load(weights_of(entry, KIND) + offsets).to(tl.float32) * power_of_two(-exponent)
        for _ in tl.static_range(PARTS if KIND == FP32 else 1):
            rounded = exact.to(tl.float16)
            exact -= rounded.to(tl.float32)
            weights = to_operand_order(rounded)
            total = _add_product(sums[0], weights, _load_tile(source, step, 0, count, PARTS))
            sums = _add_other_tiles(total, sums, weights, source, step, count, PARTS)
    return sums


@triton.jit
def _load_tile(
    source: tl.tuple, step: tl.tensor, first_row: tl.tensor, count: tl.tensor, PARTS: tl.constexpr
) -> tl.tuple:
    """A block of inputs of 8 rows: a tuple of its parts, and its scales."""
    activations, scales, in_blocks = source
    stride = PARTS * in_blocks * 128
    parts: tl.tuple = ()
    for part in tl.static_range(PARTS):
        rows = activations + first_row * stride + (part * in_blocks + step) * 128
        parts += (load_inputs(rows, stride, count - first_row),)
    row = tl.minimum(first_row + tl.arange(0, 8), count - 1)
    return parts, tl.load(scales + row * in_blocks + step)


@triton.jit
def _add_other_tiles(
    first_total: tl.tensor,
    sums: tl.tuple,
    weights: tl.tensor,
    source: tl.tuple,
    step: tl.tensor,
    count: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tuple:
    updated: tl.tuple = (first_total,)
    for tile in tl.static_range(1, len(sums)):
        total = sums[tile]
        if count > 8 * tile:
            total = _add_product(total, weights, _load_tile(source, step, 8 * tile, count, PARTS))
        updated += (total,)
    return updated


@triton.jit
def _add_product(total: tl.tensor, weights: tl.tensor, inputs: tl.tuple) -> tl.tensor:
    """Tensor cores truncate as they add, so they are left only one block's sum at a time."""
    parts, scales = inputs
    product = tl.zeros(total.shape, tl.float32)
    for part in tl.static_range(len(parts)):
        product = tl.dot(weights, as_operand(parts[len(parts) - 1 - part]), product)
    return tl.fma(product, scales[None, None, :], total)
