"""The native CPU back end."""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from ...formats import Matrix
from ...interface import Expert, ExpertBank, Linear
from ...launch import launch_native
from . import _kernels
from .arena import Arena
from .packing import FLOAT_KINDS, MatrixTable
from .tiers import Tier, find_tier

_CPU = torch.device("cpu")


class NativeBackend:
    """Multiplies straight from packed weights. A row's bits depend on no other row and no thread count.

    With float32, weights are decoded exactly and sums are fp32. With a 16-bit dtype, mul1 matrices
    take a faster integer kernel, unless `wide_sums` is set or the tier is the portable one.
    """

    def __init__(self, dtype: torch.dtype, *, tier: str | None = None) -> None:
        self._tier = find_tier(tier)
        self._exact = dtype == torch.float32
        self._arena = Arena()
        self.name = f"native-{self._tier.name}"

    def linear(self, matrices: Sequence[Matrix], *, wide_sums: bool = False) -> Linear:
        return _Linear(self._tier, self._table(wide_sums), matrices, grouped=False)

    def grouped_linear(self, matrices: Sequence[Matrix]) -> Linear:
        return _Linear(self._tier, self._table(), matrices, grouped=True)

    def expert_bank(self, routed: Iterable[Expert], shared: Expert, swiglu_limit: float) -> ExpertBank:
        return _ExpertBank(self._tier, self._table(), routed, shared, swiglu_limit)

    def _table(self, wide_sums: bool = False) -> MatrixTable:
        return MatrixTable(self._arena, self._tier, exact=self._exact or wide_sums)


class _Linear:
    def __init__(self, tier: Tier, table: MatrixTable, matrices: Sequence[Matrix], *, grouped: bool) -> None:
        widths = [matrix.in_features for matrix in matrices]
        if len(set(widths)) != 1:
            raise ValueError(f"matrices multiplied together need one input width, not {widths}")
        for matrix in matrices:
            table.add(matrix)
        self._tier, self._table = tier, table
        self._arguments = (table.finish(), len(matrices), grouped)
        self._in_features = sum(widths) if grouped else widths[0]
        self._out_features = sum(matrix.out_features for matrix in matrices)
        self.nbytes = table.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        x = _readable(x, self._in_features)
        out = torch.empty(x.shape[0], self._out_features, dtype=torch.float32, device=_CPU)
        launch_native("linear", self._run, x, out)
        return out

    def _run(self, x: Tensor, out: Tensor) -> None:
        _kernels.linear(self._tier.where(), *self._arguments, _describe(x), out.data_ptr())


class _ExpertBank:
    def __init__(
        self, tier: Tier, table: MatrixTable, routed: Iterable[Expert], shared: Expert, limit: float
    ) -> None:
        self._hidden = hidden = shared.gate.in_features
        for index, expert in enumerate(chain(routed, [shared])):
            inner = expert.gate.out_features
            shapes = [(matrix.in_features, matrix.out_features) for matrix in expert]
            if shapes != [(hidden, inner), (hidden, inner), (inner, hidden)]:
                raise ValueError(f"expert {index}'s matrices {shapes} don't fit a hidden size of {hidden}")
            for matrix in expert:
                table.add(matrix)
        self._tier, self._table = tier, table
        self._arguments = (table.finish(), index, limit)  # the shared expert's index counts the routed ones
        self.nbytes = table.nbytes

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        x = _readable(x, self._hidden)
        shape = expert_ids.shape
        if len(shape) != 2 or shape[0] != x.shape[0] or weights.shape != shape:
            raise ValueError(f"ids {list(shape)} and weights {list(weights.shape)} must be [{len(x)}, top_k]")
        on_cpu = expert_ids.is_cpu and weights.is_cpu
        if expert_ids.dtype != torch.int64 or weights.dtype != torch.float32 or not on_cpu:
            raise ValueError("expert ids must be int64 and their weights fp32, both on the CPU")
        out = torch.empty(shape[0], self._hidden, dtype=torch.float32, device=_CPU)
        launch_native("expert_bank", self._run, x, expert_ids.contiguous(), weights.contiguous(), out)
        return out

    def _run(self, x: Tensor, expert_ids: Tensor, weights: Tensor, out: Tensor) -> None:
        routing = (expert_ids.data_ptr(), weights.data_ptr(), expert_ids.shape[1])
        _kernels.expert_bank(self._tier.where(), *self._arguments, _describe(x), routing, out.data_ptr())


def _readable(x: Tensor, width: int) -> Tensor:
    if x.shape[1:] != (width,) or not x.is_cpu:
        raise ValueError(f"expected a CPU tensor [rows, {width}], not {list(x.shape)} on {x.device}")
    if x.dtype not in FLOAT_KINDS:
        x = x.float()
    return x if x.stride(1) == 1 else x.contiguous()


def _describe(x: Tensor) -> tuple[int, int, int, int]:
    return x.data_ptr(), FLOAT_KINDS[x.dtype], x.shape[0], x.stride(0)
