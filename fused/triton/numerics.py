"""Arithmetic that the kernels share. Values are fp32 in registers, whatever the activation dtype."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
# Rows of every `tl.dot`. Fewer are padded and more take more programs, so a row's bits never vary.
TILE = tl.constexpr(16)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest value of `dtype`, ties to even, as fp32."""
    return x.to(dtype).to(tl.float32)


@triton.jit
def inverse_rms(square_sum: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(square_sum / WIDTH + eps)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def exact_dot(x: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + x @ weights with fp32 sums, losing no bit of either factor. Never TF32."""
    if x.dtype == tl.float32:
        # Transposed for the interpreter, whose BLAS sums a product's rows in different orders but its columns
        # alike. On a card it makes no difference.
        total = tl.dot(weights.to(tl.float32).T, x.T, total.T, input_precision="ieee").T
    elif weights.dtype == tl.bfloat16:
        total = tl.dot(x, weights, total)
    else:
        # Three bf16 terms hold all 24 bits of an fp32 weight, and run on tensor cores.
        rest = weights.to(tl.float32)
        for _ in tl.static_range(3):
            term = (rest.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
            total = tl.dot(x, term.to(tl.bfloat16), total)
            rest -= term
    return total
