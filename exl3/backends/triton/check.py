"""Checks, on the user's own card, the code that the interpreter can't run."""

from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import Fp4Matrix, Fp8Matrix, NvFp4Matrix
from ...formats.random import Format, random_matrix
from ...formats.trellis import CODEBOOKS, codebook_values, decode_inner
from ...launch import launch_triton
from .codebooks import INLINE_PTX, decode_e4m3, decode_e8m0, decode_states
from .product import LAUNCH_OPTIONS, decode_block, load_block
from .repacking import CodedMatrix, repack_codes
from .table import format_of, format_of_rate
from .trellis import repack_trellis, to_operand_order

_RATES = (2, 5, 6)  # those of the published drafter
_CODED: tuple[Format, ...] = ("w4a16-asym", "w8a16", "fp8-channel", "nvfp4")


def check_decoders(device: torch.device | str) -> list[str]:
    """Names the decoders that differ from the reference, which an empty list says none does.

    It covers all 65,536 states of each codebook, through the inline PTX and through its plain twin; every
    FP8 code at every scale; and the cutting of weights from a repacked matrix of each format.
    """
    device = torch.device(device)
    with torch.cuda.device_of(torch.empty(0, device=device)):
        agrees = {
            f"{codebook} codebook ({'PTX' if ptx else 'plain'})": _codebook_agrees(index, ptx, device)
            for index, codebook in enumerate(CODEBOOKS)
            for ptx in sorted({False, INLINE_PTX.value and codebook == "mul1"})
        }
        agrees["FP8"] = _fp8_agrees(device)
        agrees |= {f"trellis at {bits} bits": trellis_agrees(bits, device) for bits in _RATES}
        agrees |= {f"FP{bits} experts": _minifloats_agree(bits, device) for bits in (4, 8)}
        agrees |= {format: _codes_agree(_trial_matrix(format), device) for format in _CODED}
    return [name for name, agreed in agrees.items() if not agreed]


def trellis_agrees(bits: float, device: torch.device) -> bool:
    shape, generator = (8, 8, round(16 * bits)), torch.Generator().manual_seed(0)
    trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, generator=generator)
    expected = decode_inner(trellis, "mul1").T
    return _block_agrees(repack_trellis(trellis, device), expected, format_of_rate("mul1", bits))


def _minifloats_agree(bits: int, device: torch.device) -> bool:
    """Random codes, with scales over the whole range that is exact."""
    draw = partial(torch.randint, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    codes, scale = draw(0, 256, (128, 16 * bits)), draw(100, 123, (128 if bits == 4 else 4, 4))
    scale[0, :2] = torch.tensor([100, 122])
    is_nan = codes & 0x7F == 0x7F
    matrix = Fp4Matrix(codes, scale) if bits == 4 else Fp8Matrix(codes.masked_fill(is_nan, 1), scale, 32)
    return _codes_agree(matrix, device)


def _trial_matrix(format: Format) -> CodedMatrix:
    """Its weights are exact in fp32, so that they round to fp16 only once."""
    matrix = random_matrix(format, 128, 128, generator=torch.Generator().manual_seed(0))
    assert isinstance(matrix, CodedMatrix)
    return replace(matrix, global_scale=torch.ones(())) if isinstance(matrix, NvFp4Matrix) else matrix


def _codes_agree(matrix: CodedMatrix, device: torch.device) -> bool:
    packed, factor = repack_codes(matrix, device)
    return _block_agrees(packed, (matrix.dequantize() / factor).half(), format_of(matrix))


def _block_agrees(packed: Tensor, expected: Tensor, kind: int) -> bool:
    wrong = torch.empty(1, dtype=torch.int32, device=packed.device)
    expected = expected.contiguous().to(packed.device)
    launch_triton(_count_wrong_weights, (1,), packed, expected, wrong, KIND=kind, **LAUNCH_OPTIONS)
    return int(wrong) == 0


def _codebook_agrees(index: int, ptx: bool, device: torch.device) -> bool:
    values = torch.empty(1 << 16, dtype=torch.float16, device=device)
    launch_triton(_decode_every_state, (16,), values, CODEBOOK=index, PTX=ptx, **LAUNCH_OPTIONS)
    return _equal(values, codebook_values(CODEBOOKS[index]))


def _fp8_agrees(device: torch.device) -> bool:
    values = torch.empty(256, 256, dtype=torch.float32, device=device)
    launch_triton(_decode_every_fp8, (16,), values, **LAUNCH_OPTIONS)
    codes = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    return _equal(values, Fp8Matrix(codes, codes.T, block=1).dequantize())


def _equal(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def _decode_every_state(values: tl.tensor, CODEBOOK: tl.constexpr, PTX: tl.constexpr) -> None:
    state = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(values + state, decode_states(state.to(tl.uint32), CODEBOOK, PTX))


@triton.jit
def _decode_every_fp8(values: tl.tensor) -> None:
    exponent = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    codes = tl.reshape(decode_e4m3(tl.arange(0, 64) * 0x04040404 + 0x03020100), (1, 256))
    tl.store(values + exponent * 256 + tl.arange(0, 256)[None, :], codes * decode_e8m0(exponent))


@triton.jit
def _count_wrong_weights(
    packed: tl.tensor, expected: tl.tensor, wrong: tl.tensor, KIND: tl.constexpr
) -> None:
    decoded = decode_block(load_block(packed.to(tl.pointer_type(tl.uint32)), KIND), KIND)
    weights = tl.load(expected + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :])
    tl.store(wrong, tl.sum((decoded != to_operand_order(weights)).to(tl.int32)))
