"""A dense drafter's RMS norms. Their epsilon is in every family's config."""

from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from ...model.parts import Parts
from ..keys import Keys


@dataclass(frozen=True)
class NormSpec:
    adds_one: bool = False  # the gain is 1 + w
    sandwich: bool = False  # Gemma 4's: sublayers' outputs are normed too, and a scalar ends each layer
    each_tap: bool = False  # has a norm of its own, before the projection


_KEYS = {"adds_one": "use_gemma_norm", "sandwich": "dspark_sandwich_norms", "each_tap": "fc_norm"}


def parse_norms(keys: Keys) -> NormSpec:
    return NormSpec(**{name: keys.get(key, bool, default=False) for name, key in _KEYS.items()})


def norm_keys(spec: NormSpec) -> dict[str, Any]:
    return {key: getattr(spec, name) or None for name, key in _KEYS.items()}


class _GainsPlusOne:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parts, name)

    def tensor(self, name: str) -> Tensor:
        stored = self._parts.tensor(name)
        return stored + 1 if "norm." in name else stored


def with_gains(parts: Parts, spec: NormSpec) -> Parts:
    """Parts in which every norm's tensor is its gain, whichever sublayer asks."""
    return cast(Parts, _GainsPlusOne(parts)) if spec.adds_one else parts
