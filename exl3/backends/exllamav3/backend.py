"""Gives each product to exllamav3's kernels, or to ours with the reason in the log."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, starmap

import torch

from ...formats import Exl3Matrix, Matrix
from ...formats.trellis import BLOCK
from ...interface import Expert, ExpertBank, Linear
from ..triton import TritonBackend
from ..triton.experts.slabs import Slabs
from .extension import load_extension, log
from .probe import probe
from .products import Bank, Gemms, moved

# It caps the gate after the SiLU, and the model before. From this limit on, the two differ by less than
# a rounding to fp16.
_LEAST_LIMIT = math.log(2**11)


class Exllamav3Backend:
    """Its kernels depend on the row count, so a row's low bits depend on its batch."""

    name = "exllamav3"

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self._extension = load_extension()
        self.triton = TritonBackend(device, dtype)
        self._device, self._dtype = torch.empty(0, device=device).device, dtype
        self._logged: set[str] = set()
        if dtype != torch.float32:  # for which every product goes to Triton
            with torch.device("cpu"):  # whatever default an engine has set
                probe(self, self._device)

    def linear(self, matrices: Sequence[Matrix], *, wide_sums: bool = False) -> Linear:
        reason = "fp32 sums, which it lacks on sm_86" if wide_sums else self.objection(matrices)
        if reason:
            return self._ours(reason).linear(matrices, wide_sums=wide_sums)
        return Gemms(self._extension, [moved(matrix, self._device) for matrix in matrices])

    def grouped_linear(self, matrices: Sequence[Matrix]) -> Linear:
        return self._ours("grouped products").grouped_linear(matrices)

    def expert_bank(self, routed: Iterable[Expert], shared: Expert, swiglu_limit: float) -> ExpertBank:
        remaining = iter(routed)
        reason = self.bank_objection((), shared, swiglu_limit)
        experts, slabs = deque[Expert](), Slabs()
        while not reason and (expert := next(remaining, None)) is not None:
            reason = self._expert_objection(expert, experts[0] if experts else expert)
            experts.append(expert if reason else self._moved(expert, slabs))
        slabs.flush()
        if reason or not experts:
            ours = self._ours(reason or "a bank of no routed experts")
            return ours.expert_bank(chain(drain(experts), remaining), shared, swiglu_limit)
        return Bank(self._extension, experts, self._moved(shared), swiglu_limit)

    def _moved(self, expert: Expert, slabs: Slabs | None = None) -> Expert:
        matrices = [moved(matrix, self._device) for matrix in expert]
        if slabs:
            slabs.add(matrix.trellis for matrix in matrices)
        return Expert(*matrices)

    def objection(self, matrices: Sequence[Matrix]) -> str | None:
        if self._dtype == torch.float32:
            return "float32 activations"
        if not all(isinstance(matrix, Exl3Matrix) for matrix in matrices):
            return "integer, FP4, FP8 and dense matrices"
        return None

    def bank_objection(self, routed: Sequence[Expert], shared: Expert, swiglu_limit: float) -> str | None:
        if swiglu_limit < _LEAST_LIMIT:
            return f"a SwiGLU limit of {swiglu_limit:g}, which it applies after the SiLU"
        pairs = [(shared, shared), *((expert, routed[0]) for expert in routed)]
        return next(filter(None, starmap(self._expert_objection, pairs)), None)

    def _expert_objection(self, expert: Expert, first: Expert) -> str | None:
        if reason := self.objection(expert):
            return reason
        gate, up, down, *others = (matrix for matrix in (*expert, *first) if isinstance(matrix, Exl3Matrix))
        if any(matrix.bias is not None for matrix in (gate, up, down)):
            return "experts with a bias"
        if gate.in_features % BLOCK or gate.out_features % BLOCK:
            return "padded experts"
        shapes = [matrix.trellis.shape for matrix in (gate, up, down, *others)]
        codebooks = {matrix.codebook for matrix in (gate, up, down, *others)}
        if shapes[:3] != shapes[3:] or gate.bits != up.bits or len(codebooks) > 1:
            return "experts of mixed rates, codebooks or sizes"
        return None

    def _ours(self, reason: str) -> TritonBackend:
        if reason not in self._logged:
            self._logged.add(reason)
            log.warning("the exllamav3 back end uses the Triton kernels for %s", reason)
        return self.triton


def drain(experts: deque[Expert]) -> Iterator[Expert]:
    """Lets go of each expert as it is repacked, so that the device never holds the bank twice."""
    while experts:
        yield experts.popleft()
