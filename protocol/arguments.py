"""Arguments that the client and the drafter both take."""

from dataclasses import dataclass
from math import inf
from numbers import Real
from operator import index
from typing import Any

MAX_TOP_K = 32
MAX_SEED = (1 << 63) - 1


def whole_number(value: Any, name: str) -> int:
    if not isinstance(value, bool):
        try:
            return index(value)
        except TypeError:
            pass
    raise ValueError(f"{name} must be an integer, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class DraftSampling:
    """Asks for drafts drawn from the softmax of their `top_k` best logits. Give each request its own seed."""

    temperature: float
    seed: int
    top_k: int = MAX_TOP_K

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= float(self.temperature) < inf:
            raise ValueError(f"temperature must be finite and at least 0, not {self.temperature!r}")
        for name, least, most in (("seed", 0, MAX_SEED), ("top_k", 1, MAX_TOP_K)):
            if not least <= whole_number(getattr(self, name), name) <= most:
                raise ValueError(f"{name} must be from {least} to {most}, not {getattr(self, name)}")
