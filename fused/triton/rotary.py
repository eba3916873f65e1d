"""RoPE with no table. Hardware sin and cos fail at large angles, and libdevice's need a stack."""

import math

import triton
import triton.language as tl

_TURNS_PER_RADIAN_64 = tl.constexpr(0x28BE60DB9391054A)  # 2^64 / 2 pi
_TURNS_PER_RADIAN_32 = tl.constexpr(2**32 / math.tau)
_RADIANS_PER_TURN_34 = tl.constexpr(math.tau / 2**34)


@triton.jit
def cos_sin(angles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For fp32 angles in [0, 2^31), within 3e-7."""
    # Counted in fixed-point turns, whole turns fall off the top of the integer: an exact reduction.
    whole = angles.to(tl.int32)
    turns = ((whole.to(tl.uint64) * _TURNS_PER_RADIAN_64) >> 32).to(tl.uint32)
    turns += ((angles - whole.to(tl.float32)) * _TURNS_PER_RADIAN_32).to(tl.uint32)
    quadrant = (turns + (1 << 29)) >> 30
    x = (turns << 2).to(tl.int32, bitcast=True).to(tl.float32) * _RADIANS_PER_TURN_34  # within pi / 4
    xx = x * x
    sin = x + x * xx * (-1 / 6 + xx * (1 / 120 + xx * (-1 / 5040 + xx * (1 / 362880))))
    cos = 1.0 + xx * (-1 / 2 + xx * (1 / 24 + xx * (-1 / 720 + xx * (1 / 40320))))
    odd = (quadrant & 1) != 0
    sign = tl.where(quadrant >= 2, -1.0, 1.0)
    return tl.where(odd, -sin, cos) * sign, tl.where(odd, cos, sin) * sign


@triton.jit
def pair_angles(
    positions: tl.tensor, frequencies: tl.tensor, pairs: tl.tensor, D: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tensor:
    """The angle of each channel pair of a head. Pairs before the last ROTARY channels get 0."""
    index = pairs - (D - ROTARY) // 2
    frequency = tl.load(frequencies + index, (index >= 0) & (index < ROTARY // 2), other=0.0)
    return positions.to(tl.int32).to(tl.float32) * frequency


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """Turns the adjacent pairs of fp32 [rows, channels] by angles [rows, channels / 2]."""
    real, imaginary = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    real, imaginary = real * cos - imaginary * sin, real * sin + imaginary * cos
    # `tl.join` here would make Triton give the products that follow a slower operand layout.
    is_real = tl.arange(0, 2)[None, None, :] == 0
    return tl.reshape(tl.where(is_real, real[:, :, None], imaginary[:, :, None]), x.shape)
