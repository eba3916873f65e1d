"""What `dspark bench matmul` does alike on every device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....exl3.formats import Matrix
from ....exl3.formats.random import random_matrix

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Plan:
    rounds: int
    rotate_bytes: int
    hidden: int = 5120
    inner: int = 2304
    rates: tuple[int, ...] = (2, 5)
    row_counts: tuple[int, ...] = (1, 5, 20)

    def copies(self, nbytes: int) -> range:
        """Enough copies of `nbytes` of weights that none is still cached when its turn comes again."""
        return range(-(-self.rotate_bytes // nbytes))


@dataclass(frozen=True)
class Contender:
    kernel: str
    dtype: str
    bind: Callable[[Tensor], Sequence[Call]]  # from an input to one call per copy of the weights
    version: str | None = None  # a peer's


def seeded_matrix(in_features: int, out_features: int, bits: int, seed: int = 0) -> Matrix:
    generator = torch.Generator().manual_seed(seed)
    return random_matrix("exl3", in_features, out_features, bits=bits, generator=generator)


def seeded_input(rows: int, width: int) -> Tensor:
    """fp32 values that fit bf16, so that no contender is charged for rounding its input."""
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)).bfloat16().float()


def describe(
    contender: Contender, bits: int, weights: int, ms: float, output: Tensor, expected: Tensor
) -> dict[str, Any]:
    return {
        "kernel": contender.kernel,
        "version": contender.version,
        "dtype": contender.dtype,
        "bits": bits,
        "rows": len(expected),
        "ms": ms,
        "weights_per_second": 1e3 * weights / ms,
        "error": float((output.float() - expected).norm() / expected.norm()),
        "vs_peer": None,
        "peer": None,
    }


def compare(result: dict[str, Any], peers: Sequence[dict[str, Any]]) -> None:
    """Notes how many times faster `result` is than the fastest of `peers`, and which that is."""
    if peers:
        fastest = min(peers, key=lambda peer: peer["ms"])
        result["vs_peer"] = fastest["ms"] / result["ms"]
        result["peer"] = {key: fastest[key] for key in ("kernel", "version")}
