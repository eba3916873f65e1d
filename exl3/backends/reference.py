"""The slow, obvious back end that every other one is checked against."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, silu

from ..formats import Exl3Matrix, Matrix
from ..formats.trellis import BLOCK, decode_inner, hadamard
from ..interface import Expert, ExpertBank, Linear

_CHUNK_WEIGHTS = 1 << 22  # decoded at a time


class ReferenceBackend:
    """Plain torch on any device. Weights stay packed, and each call decodes them a chunk at a time.

    With float32 nothing is rounded. With a 16-bit dtype, EXL3 inputs, the SwiGLU product and routing
    weights are rounded to fp16, and both sides of any other product to the dtype. Sums are
    always fp32. Gradients reach dense weights, which are shared rather than copied.

    The expert bank reads its ids on the host, so this back end can't be captured in a graph.
    """

    name = "reference"

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self._device = torch.device(device)
        self._dtype = dtype

    def linear(self, matrices: Sequence[Matrix], *, wide_sums: bool = False) -> Linear:
        return _Linear(self._moved(matrices), self._dtype, grouped=False)

    def grouped_linear(self, matrices: Sequence[Matrix]) -> Linear:
        return _Linear(self._moved(matrices), self._dtype, grouped=True)

    def expert_bank(self, routed: Iterable[Expert], shared: Expert, swiglu_limit: float) -> ExpertBank:
        experts = [Expert(*self._moved(expert)) for expert in routed]
        return _ExpertBank(experts, Expert(*self._moved(shared)), swiglu_limit, self._dtype)

    def _moved(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        return [matrix.map_tensors(lambda tensor: tensor.to(self._device)) for matrix in matrices]


class _Linear:
    def __init__(self, matrices: list[Matrix], dtype: torch.dtype, *, grouped: bool) -> None:
        self._matrices, self._dtype, self._grouped = matrices, dtype, grouped
        self.nbytes = sum(matrix.nbytes for matrix in matrices)

    def __call__(self, x: Tensor) -> Tensor:
        count = len(self._matrices)
        inputs = x.tensor_split(count, dim=-1) if self._grouped else [x] * count
        pairs = zip(inputs, self._matrices, strict=True)
        return _side_by_side([_multiply(part, matrix, self._dtype) for part, matrix in pairs])


class _ExpertBank:
    def __init__(self, routed: list[Expert], shared: Expert, limit: float, dtype: torch.dtype) -> None:
        self._routed, self._shared, self._limit, self._dtype = routed, shared, limit, dtype
        self.nbytes = sum(matrix.nbytes for expert in (*routed, shared) for matrix in expert)

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        weights = _as_fp16(weights, self._dtype)
        out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        for expert_id in expert_ids.unique().tolist():
            rows, choices = torch.where(expert_ids == expert_id)
            routed = self._apply(self._routed[expert_id], x[rows])
            out.index_add_(0, rows, weights[rows, choices, None] * routed)
        return out + self._apply(self._shared, x)

    def _apply(self, expert: Expert, x: Tensor) -> Tensor:
        gate = _multiply(x, expert.gate, self._dtype).clamp(max=self._limit)
        up = _multiply(x, expert.up, self._dtype).clamp(-self._limit, self._limit)
        return _multiply(_as_fp16(silu(gate) * up, self._dtype), expert.down, self._dtype)


def _multiply(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if x.shape[-1] != matrix.in_features:
        raise ValueError(f"the input is {x.shape[-1]} wide, but the matrix takes {matrix.in_features}")
    width = max(1, _CHUNK_WEIGHTS // (matrix.in_features * BLOCK)) * BLOCK
    chunks = [matrix]
    if matrix.out_features > width:
        chunks = [matrix.slice_outputs(at, at + width) for at in range(0, matrix.out_features, width)]
    return _side_by_side([_multiply_chunk(x, chunk, dtype) for chunk in chunks])


def _multiply_chunk(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if not isinstance(matrix, Exl3Matrix):
        return linear(x.to(dtype).float(), matrix.dequantize().to(dtype).float())
    x = pad(_as_fp16(x, dtype), (0, len(matrix.suh) - matrix.in_features))
    inner = decode_inner(matrix.trellis, matrix.codebook).float()
    y = hadamard(hadamard(x * matrix.suh) @ inner) * matrix.svh
    return (y if matrix.bias is None else y + matrix.bias)[..., : matrix.out_features].contiguous()


def _as_fp16(x: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32, after the rounding to fp16 that 16-bit serving applies. Like the kernels, it never overflows."""
    x = x.float()
    if dtype == torch.float32:
        return x
    scale = (x.detach().frexp().exponent - 15).clamp(min=0).exp2()
    return (x / scale).half().float() * scale


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
