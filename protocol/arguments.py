"""Arguments that the client and the drafter both take."""

from dataclasses import dataclass
from math import inf
from numbers import Real
from operator import index
from typing import Any

MAX_TOP_K = 32
MAX_SEED = (1 << 63) - 1


def whole_number(name: str, value: Any, least: float = -inf, greatest: float = inf) -> int:
    try:
        if not isinstance(value, bool) and least <= (number := index(value)) <= greatest:
            return number
    except TypeError:
        pass
    bounds = (f" from {least}" if least > -inf else "") + (f" to {greatest}" if greatest < inf else "")
    raise ValueError(f"{name} must be a whole number{bounds}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class DraftSampling:
    """Draws a request's drafts from the softmax of their `top_k` best logits. Temperature 0 is greedy.

    The noise depends on the seed and the draft's position alone, so give each request its own seed.
    """

    temperature: float
    seed: int
    top_k: int = MAX_TOP_K

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= float(self.temperature) < inf:
            raise ValueError(f"temperature must be finite and at least 0, not {self.temperature!r}")
        whole_number("seed", self.seed, 0, MAX_SEED)
        whole_number("top_k", self.top_k, 1, MAX_TOP_K)
