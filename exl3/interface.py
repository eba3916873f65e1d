"""What the model needs from a matrix back end."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .formats import Matrix

# A linear or an expert bank, or a wrapper with it as `__wrapped__`. An op is told which will read its result,
# so that its kernel can do their first step as well. It is a hint, which changes no result.
Reader = Callable[..., Tensor]


class Linear(Protocol):
    @property
    def nbytes(self) -> int:
        """Resident bytes of weights and tables."""

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, in] in any float dtype, with unit stride along `in`, to a new fp32 [rows, out]."""


class Expert(NamedTuple):
    """down(silu(min(gate(x), limit)) * clip(up(x), -limit, limit))"""

    gate: Matrix
    up: Matrix
    down: Matrix


class ExpertBank(Protocol):
    @property
    def nbytes(self) -> int:
        """Resident bytes of weights and tables."""

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Each row's weighted sum of its chosen experts, plus the shared one, as fp32 [rows, hidden].

        x is [rows, hidden]. expert_ids (int64; in range and distinct within a row) and weights (fp32)
        are contiguous [rows, top_k].
        """


class Backend(Protocol):
    """Builds products for one device and activation dtype.

    Matrices arrive on the CPU, in any mix of formats. A back end moves or repacks them, leaves the
    originals unchanged, and keeps no second copy.
    """

    name: str

    def linear(self, matrices: Sequence[Matrix], *, wide_sums: bool = False) -> Linear:
        """Products that share one input, with their outputs side by side.

        `wide_sums` demands fp32 accumulation, for products whose terms largely cancel.
        """

    def grouped_linear(self, matrices: Sequence[Matrix]) -> Linear:
        """Matrix g multiplies the g-th equal slice of the input; the outputs lie side by side."""

    def expert_bank(self, routed: Iterable[Expert], shared: Expert, swiglu_limit: float) -> ExpertBank:
        """`routed` is read once, an expert at a time, so that loading never holds the bank twice."""
