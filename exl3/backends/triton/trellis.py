"""The trellis, laid out so that each thread decodes the very weights that it feeds to the tensor cores.

A program of 128 threads takes a block of 128 x 128 weights at a time. A *run* is a quarter of a tile's ring:
64 positions, which are 16 inputs by 4 outputs and fill 2 * bits words. Each thread decodes two runs. With

    output = 32 * warp + 16 * tile + 8 * b2 + 2 * quarter + b5    (b0..b5: the position within the run)
    input  = 64 * run + 16 * quad + 8 * b1 + 4 * b4 + 2 * b3 + b0

thread 32 * warp + 16 * tile + 4 * quarter + quad holds, for every b and run, one weight. That is how the
first operand of an m16n8k16 product is spread over a warp, up to an order of outputs and of inputs, so
the weights go from memory to the tensor cores through registers alone. Results never depend on this: if
a compiler picks other layouts, it converts between them and the kernel is only slower.

A block's words are stored as planes of [thread, 2 words, run], so that a thread loads 128 bits at a time
and a warp 512 consecutive bytes. Half rates end in a plane of single words.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .codebooks import INLINE_PTX, decode_states

_REPACK_BYTES = 32 << 20  # bounds the temporaries of a large matrix


def repack_trellis(trellis: Tensor, device: torch.device) -> Tensor:
    """int16 [k/16, n/16, 16 * bits] to int32 [n/128, k/128, 512 * bits]: the same words in another order."""
    in_blocks, out_blocks, words = len(trellis) // 8, trellis.shape[1] // 8, trellis.shape[2] // 8
    packed = torch.empty(out_blocks, in_blocks, 256 * words, dtype=torch.int32, device=device)
    paired = words - words % 2
    chunk = max(1, _REPACK_BYTES // packed[:, 0].nbytes)
    for start in range(0, in_blocks, chunk):
        source = trellis[8 * start : 8 * (start + chunk)].to(device).contiguous().view(torch.int32)
        # [in block, run, quad, out block, (warp, tile, quarter), word] to [out, in, thread, word, run]
        runs = source.view(-1, 2, 4, out_blocks, 32, words).permute(3, 0, 4, 2, 5, 1).flatten(2, 3)
        target = packed[:, start : start + chunk]
        planes = runs[..., :paired, :].unflatten(3, (-1, 2)).transpose(2, 3)
        target[..., : 256 * paired].view(planes.shape).copy_(planes)
        if paired < words:
            target[..., 256 * paired :] = runs[..., -1, :].flatten(2)
    return packed


@triton.jit
def load_runs(block: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """A tuple of uint32 [thread, run]: the word that precedes each run in its ring, then the run's own."""
    thread = tl.arange(0, 128)[:, None]
    run = tl.arange(0, 2)[None, :]
    previous = (thread & 0x73) | ((thread + 12) & 12)  # the quarter before, wrapping round the tile
    if WORDS % 2:
        words: tl.tuple = (tl.load(block + (WORDS - 1) * 256 + previous * 2 + run),)
    else:
        words = (tl.load(block + (WORDS - 2) * 256 + previous * 4 + 2 + run),)
    return load_planes(words, block, WORDS)


@triton.jit
def load_planes(words: tl.tuple, block: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """Appends each run's own words."""
    for plane in tl.static_range(WORDS // 2):
        pair = tl.load(block + plane * 512 + tl.arange(0, 512))
        first, second = tl.split(tl.permute(tl.reshape(pair, (128, 2, 2)), (0, 2, 1)))
        words += (first, second)
    if WORDS % 2:
        words += (
            tl.load(block + (WORDS - 1) * 256 + tl.arange(0, 128)[:, None] * 2 + tl.arange(0, 2)[None, :]),
        )
    return words


@triton.constexpr_function
def _window_end(position: int, words: int) -> int:
    """The bit at which a 32-bit window round a position's state ends, counted from the preceding word.

    A state that lies on a byte of its window takes one instruction to cut out. Windows are whole words where
    possible, and else 24 bits apart, so that three states can share one shift.
    """
    end = 32 + (position + 1) * words // 2
    if -end % 32 in (0, 8, 16):
        return end + -end % 32
    shared = end + 8 * (-(end // 8) % 3)
    return shared if shared <= 32 * (words + 1) else end


@triton.jit
def decode_runs(words: tl.tuple, CODEBOOK: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """fp16 [warp, 32 outputs, 128 inputs], in the orders of `to_operand_order` and `from_result_order`."""
    states: tl.tuple = ()
    for i in tl.static_range(64):
        window = words[(_window_end(i, WORDS) - 1) // 32]
        if _window_end(i, WORDS) % 32:
            earlier = words[_window_end(i, WORDS) // 32 - 1]
            shift = 32 - _window_end(i, WORDS) % 32
            if INLINE_PTX:  # which also keeps the compiler from undoing the sharing
                window = tl.inline_asm_elementwise(
                    "shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [window, earlier, shift], tl.uint32, True, 1
                )
            else:
                window = (window >> shift) | (earlier << (_window_end(i, WORDS) % 32))
        states += (window >> (_window_end(i, WORDS) - 32 - (i + 1) * WORDS // 2),)
    return runs_as_operand(decode_states(join_positions(states, 6) & 0xFFFF, CODEBOOK, INLINE_PTX))


@triton.jit
def join_positions(parts: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    """Stacks 2 ** BITS tensors along new last axes, one for each bit of their index, the highest first."""
    for _ in tl.static_range(BITS):
        joined: tl.tuple = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    return parts[0]


@triton.jit
def runs_as_operand(weights: tl.tensor) -> tl.tensor:
    """[thread, run, position] to [warp, 32 outputs, 128 inputs]."""
    # [warp, (tile, quarter), quad, run, b5, b4, b3, b2, b1, b0]
    weights = tl.reshape(weights, (4, 8, 4, 2, 2, 2, 2, 2, 2, 2))
    return tl.reshape(tl.permute(weights, (0, 4, 7, 1, 3, 8, 6, 2, 5, 9)), (4, 32, 128))


@triton.jit
def to_operand_order(weights: tl.tensor) -> tl.tensor:
    """[128 outputs, 128 inputs], as `decode_runs` would give them."""
    # [warp, tile, b2, quarter, b5, run, quad, b1, b4, b3, b0]
    weights = tl.reshape(weights, (4, 2, 2, 4, 2, 2, 4, 2, 2, 2, 2))
    return tl.reshape(tl.permute(weights, (0, 4, 2, 1, 3, 5, 7, 9, 6, 8, 10)), (4, 32, 128))


@triton.jit
def load_inputs(rows: tl.tensor, stride: tl.tensor, count: tl.tensor) -> tl.tensor:
    """128 fp16 inputs of 8 rows, for `as_operand`. Each warp loads its own copy, straight into registers.

    Rows from `count` on repeat the last one. They stay in pairs, which a loop can carry without unpacking.
    """
    index = tl.arange(0, 2048)  # [run, b1, warp, row, quad, b4, b3]
    row = tl.minimum(index // 16 % 8, count - 1)
    pair = index // 1024 * 32 + index // 4 % 4 * 8 + index // 512 % 2 * 4 + index % 4
    return tl.load(rows.to(tl.pointer_type(tl.uint32)) + row * (stride // 2) + pair)


@triton.jit
def split_halves(pairs: tl.tensor) -> tl.tensor:
    """uint32 [...] as fp16 [..., 2]."""
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)


@triton.jit
def as_operand(pairs: tl.tensor) -> tl.tensor:
    """fp16 [warp, 128 inputs, 8 rows]."""
    x = split_halves(pairs)
    return tl.reshape(tl.permute(tl.reshape(x, (4, 4, 8, 4, 2, 2, 2)), (1, 0, 5, 3, 4, 6, 2)), (4, 128, 8))


@triton.jit
def from_result_order(product: tl.tensor) -> tl.tensor:
    """[warp, 32 outputs, 8 rows] to [8 rows, 128 outputs]."""
    product = tl.reshape(product, (4, 2, 2, 2, 4, 8))  # [warp, b5, b2, tile, quarter, row]
    return tl.reshape(tl.permute(product, (5, 0, 3, 2, 4, 1)), (8, 128))
