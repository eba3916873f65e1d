"""A dense drafter's RMS norms. Their epsilon is in every family's config."""

from dataclasses import dataclass
from typing import Any

from ..keys import Keys


@dataclass(frozen=True)
class NormSpec:
    adds_one: bool = False  # the gain is 1 + w


def parse_norms(keys: Keys) -> NormSpec:
    return NormSpec(adds_one=keys.get("use_gemma_norm", bool, default=False))


def norm_keys(spec: NormSpec) -> dict[str, Any]:
    return {"use_gemma_norm": spec.adds_one or None}
