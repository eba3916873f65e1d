"""The numbers by which kernels know formats, and what follows from each."""

import triton
import triton.language as tl

from ...formats.trellis import CODEBOOKS

# An EXL3 kind is 32 * the codebook's index + twice the bits. Codes follow: those whose scales are bytes,
FP8, FP4, NVFP4 = map(tl.constexpr, range(96, 99))
# then those with scale words, each plus 0, 1 or 2 for groups of 128, 64 or 32 inputs. Floats come last.
SCALED_FP8, INT4, INT8 = map(tl.constexpr, range(100, 112, 4))
BF16, FP16, FP32 = map(tl.constexpr, range(112, 115))

# kind: (name, bits of a weight)
_PLAIN = {
    FP8.value: ("fp8", 8),
    FP4.value: ("fp4", 4),
    NVFP4.value: ("nvfp4", 4),
    **{
        first.value + step: (f"{name} by {128 >> step}", bits)
        for first, name, bits in ((SCALED_FP8, "fp8", 8), (INT4, "int4", 4), (INT8, "int8", 8))
        for step in range(3)
    },
    BF16.value: ("bf16", 16),
    FP16.value: ("fp16", 16),
    FP32.value: ("fp32", 32),
}


def name_of(kind: int) -> str:
    return _PLAIN[kind][0] if kind in _PLAIN else f"{CODEBOOKS[kind // 32]} {kind % 32 / 2:g}-bit"


@triton.constexpr_function
def run_words(kind: int) -> int:
    """Of a run of 64 weights: twice the bits per weight."""
    return 2 * _PLAIN[kind][1] if kind in _PLAIN else kind & 31


@triton.constexpr_function
def scale_words(kind: int) -> int:
    """Those that follow the codes of a block of 128 x 128."""
    if kind < FP8.value:
        return 0
    return 128 << kind % 4 if kind >= SCALED_FP8.value else 256 if kind == NVFP4.value else 128
