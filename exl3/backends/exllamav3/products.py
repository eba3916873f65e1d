"""The calls into exllamav3's extension, which takes fp16 inputs and checks little about them."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats import Exl3Matrix, Matrix
from ...formats.trellis import BLOCK
from ...interface import Expert
from ...launch import launch_native
from ..triton.inputs import check_choices, check_expert, check_input, common_width
from .extension import installed_version

_SLOTS = 256  # pairs of a row and an expert: the most that one call takes
_SILU = 0


def moved(matrix: Matrix, device: torch.device) -> Exl3Matrix:
    """A contiguous and aligned copy."""
    assert isinstance(matrix, Exl3Matrix)
    return matrix.map_tensors(lambda t: t.to(device, copy=True, memory_format=torch.contiguous_format))


class Gemms:
    def __init__(self, extension: ModuleType, matrices: Sequence[Exl3Matrix]) -> None:
        self._gemm, self._matrices = extension.exl3_gemm, matrices
        self._in_features = common_width(matrices)
        self._tuned_rows: set[int] = set()
        self.nbytes = sum(matrix.nbytes for matrix in matrices)

    def __call__(self, x: Tensor) -> Tensor:
        check_input(x, self._in_features, self._matrices[0].trellis.device)
        if len(x) not in self._tuned_rows and x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"exllamav3 tunes itself at first use: run {len(x)} rows before capturing them"
            )
        self._tuned_rows.add(len(x))
        x = _as_fp16(x)
        if padding := -self._in_features % BLOCK:
            x = pad(x, (0, padding))
        parts = [self._multiply(x, matrix) for matrix in self._matrices]
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim=1)

    def _multiply(self, x: Tensor, matrix: Exl3Matrix) -> Tensor:
        out = x.new_empty(len(x), len(matrix.svh), dtype=torch.float32)
        tensors = (x, matrix.trellis, out, matrix.suh, torch.empty_like(x), matrix.svh)
        launch_native("exl3_gemm", self._gemm, *tensors, -1, *_codebook_flags(matrix), 0)
        return (out if matrix.bias is None else out + matrix.bias)[:, : matrix.out_features]


class Bank:
    """The shared expert is a bank of one, whose result the routed call adds to its own."""

    def __init__(self, extension: ModuleType, routed: Sequence[Expert], shared: Expert, limit: float) -> None:
        self._hidden = shared.gate.in_features
        self._routed = _Experts(extension, routed, self._hidden, limit)
        self._shared = _Experts(extension, [shared], self._hidden, limit)
        device = self._shared.device
        self._shared_ids = torch.zeros(_SLOTS, 1, dtype=torch.int64, device=device)
        self._shared_weights = torch.ones(_SLOTS, 1, dtype=torch.float16, device=device)
        self._zero = torch.zeros(1, dtype=torch.float32, device=device)
        constants = (self._shared_ids, self._shared_weights, self._zero)
        self.nbytes = self._routed.nbytes + self._shared.nbytes + sum(tensor.nbytes for tensor in constants)

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        check_input(x, self._hidden, self._shared.device)
        check_choices(x, expert_ids, weights)
        x, weights = _as_fp16(x), weights.half()
        # Its clamps turn NaN into numbers. Adding 0 * x keeps a broken row visibly broken.
        broken = x * self._zero
        shared, out = torch.empty_like(broken), torch.empty_like(broken)
        step = _SLOTS // max(expert_ids.shape[1], 1)
        for start in range(0, len(x), step):
            rows, count = slice(start, start + step), min(step, len(x) - start)
            everyone = (self._shared_ids[:count], self._shared_weights[:count])
            self._shared.write(x[rows], *everyone, broken[rows], shared[rows])
            self._routed.write(x[rows], expert_ids[rows], weights[rows], shared[rows], out[rows])
        return out


class _Experts:
    """Experts of one shape, rate and codebook."""

    def __init__(self, extension: ModuleType, experts: Sequence[Expert], hidden: int, limit: float) -> None:
        for expert in experts:
            check_expert(expert, hidden)
        self._run, self._hidden = extension.exl3_moe_coop, hidden
        self._matrices = [matrix for expert in experts for matrix in expert if isinstance(matrix, Exl3Matrix)]
        gate, up, down = self._matrices[:3]
        self.device, self._inner = gate.trellis.device, gate.out_features
        addresses = [
            [getattr(matrix, field).data_ptr() for matrix in self._matrices[role::3]]
            for role in range(3)
            for field in ("trellis", "suh", "svh")
        ]
        tables = torch.tensor(addresses, dtype=torch.int64, device=self.device)
        biases, rates = (None, None, None), (gate.bits, up.bits, down.bits)
        # 1.7 takes a second limit, which SiLU doesn't use.
        limits = [float(limit)] if installed_version().startswith("1.6.") else [float(limit), 0.0]
        self._description = (*tables, *biases, *rates, *_codebook_flags(gate), _SILU, *limits, True)
        # Zeroed once. Each call clears those that the next needs, provided the scratch keeps its size.
        length = _SLOTS * (self._inner + hidden) // BLOCK + 2 * _SLOTS + 3
        self._counters = torch.zeros(length, dtype=torch.int32, device=self.device)
        self.nbytes = tables.nbytes + self._counters.nbytes + sum(matrix.nbytes for matrix in self._matrices)

    def write(self, x: Tensor, expert_ids: Tensor, weights: Tensor, addend: Tensor, out: Tensor) -> None:
        scratch = (
            *x.new_empty(2, _SLOTS, self._hidden),  # the transformed inputs of gate and up
            *out.new_empty(2, _SLOTS, self._inner),  # their products
            x.new_empty(_SLOTS, self._inner),  # the input of down
            out.new_empty(_SLOTS, self._hidden),  # its product
        )
        routing = (x, expert_ids, weights, -1, -1, self._hidden)  # -1: every expert is on this device
        results = (self._counters, out, addend, None)
        launch_native("exl3_moe_coop", self._run, *routing, *self._description, *scratch, *results)


def _as_fp16(x: Tensor) -> Tensor:
    """Always a copy: the kernels assume more alignment than a view has."""
    return x.to(torch.float16, copy=True, memory_format=torch.contiguous_format)


def _codebook_flags(matrix: Exl3Matrix) -> tuple[bool, bool]:
    return matrix.codebook == "mcg", matrix.codebook == "mul1"
