import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from ..fused._types import CANDIDATES
from ._arguments import whole_number
from ._buffers import Request

_GREEDY_BELOW = 1e-6  # a colder temperature could round to zero in fp32


@dataclass(frozen=True, kw_only=True)
class DraftSampling:
    """Draws a request's drafts from the softmax of their `top_k` best logits. Temperature 0 is greedy.

    The noise depends on the seed and the draft's position alone, so a repeated call repeats its drafts.
    """

    temperature: float
    seed: int
    top_k: int = CANDIDATES

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, not {self.temperature!r}")
        whole_number("seed", self.seed, 0, (1 << 63) - 1)
        whole_number("top_k", self.top_k, 1, CANDIDATES)


def with_sampling(requests: Sequence[Request], sampling: Sequence[DraftSampling | None]) -> list[Request]:
    entries = sampling if isinstance(sampling, Sequence) else [False]
    if len(entries) != len(requests) or not all(isinstance(each, DraftSampling | None) for each in entries):
        raise ValueError(
            f"sampling must hold a DraftSampling or None for each of the {len(requests)} requests"
        )
    return [
        request._replace(seed=each.seed, top_k=each.top_k, temperature=each.temperature)
        if each and each.temperature >= _GREEDY_BELOW
        else request
        for request, each in zip(requests, entries, strict=True)
    ]
