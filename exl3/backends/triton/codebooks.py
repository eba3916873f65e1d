"""States and FP8 bytes to values."""

import triton
import triton.language as tl

from ...formats.trellis import CODEBOOKS, MULTIPLIERS

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
INLINE_PTX = tl.constexpr(not INTERPRETED.value)
# Triton 3.6 needs a few more than 3.9, and would spill in the tightest tiles.
SPARES_REGISTERS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)

_MCG, _MUL1 = (tl.constexpr(CODEBOOKS.index(name)) for name in ("mcg", "mul1"))
_3INST_MULTIPLIER, _MCG_MULTIPLIER, _MUL1_MULTIPLIER = (tl.constexpr(MULTIPLIERS[name]) for name in CODEBOOKS)

# Two states to two fp16 values. Added to 0x6400, a byte sum t reads as the fp16 number 1024 + t.
_MUL1_PTX = tl.constexpr(f"""{{
.reg .b32 low, high, slope, offset;
mul.lo.u32 low, $1, {MULTIPLIERS["mul1"]:#x};
mul.lo.u32 high, $2, {MULTIPLIERS["mul1"]:#x};
dp4a.u32.u32 low, low, 0x01010101, 0x6400;
dp4a.u32.u32 high, high, 0x01010101, 0x6400;
prmt.b32 low, low, high, 0x5410;
mov.b32 slope, 0x1eee1eee;
mov.b32 offset, 0xc931c931;
fma.rn.f16x2 $0, low, slope, offset;
}}""")


@triton.jit
def decode_states(states: tl.tensor, CODEBOOK: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """uint32 below 65536 to fp16."""
    if CODEBOOK != _MUL1:
        hashed = states * _MCG_MULTIPLIER if CODEBOOK == _MCG else states * _3INST_MULTIPLIER + 64248484
        halves = (hashed & 0x8FFF8FFF) ^ 0x3B603B60
        low = halves.to(tl.uint16).to(tl.float16, bitcast=True)
        values = low + (halves >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
    elif PTX:
        values = tl.inline_asm_elementwise(_MUL1_PTX, "=r,r,r", [states], tl.float16, True, 2)
    else:
        hashed = states * _MUL1_MULTIPLIER
        byte_sum = (hashed & 255) + (hashed >> 8 & 255) + (hashed >> 16 & 255) + (hashed >> 24)
        values = ((887 * byte_sum.to(tl.int32) - 452608).to(tl.float32) * 2.0**-17).to(tl.float16)
    return values


@triton.jit
def decode_e4m3(words: tl.tensor) -> tl.tensor:
    """The bytes of int32 [...] as fp32 [..., 2, 2]. sm_86 has no FP8 type."""
    codes = tl.join(tl.join(words << 24, words << 8), tl.join(words << 16, words))
    # In fp32's fields, a code reads as its value / 2 ** 120, subnormals included.
    values = ((codes >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    return tl.where(tl.abs(values) == 480.0, float("nan"), values)


@triton.jit
def decode_e8m0(exponents: tl.tensor) -> tl.tensor:
    """uint8 to fp32. 2 ** -127 is subnormal and 255 is NaN: both have the fraction's top bit set."""
    exponents = exponents.to(tl.int32)
    bits = (exponents << 23) | tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0)
    return bits.to(tl.float32, bitcast=True)
