"""The scales at a dense drafter's two ends: on its embedding and on its logits."""

from dataclasses import dataclass
from typing import Any

from ..keys import Keys

HEAD_DIVISOR_KEY = "logits_mup_width_multiplier"  # a target's key, which comes with its head


@dataclass(frozen=True)
class LogitSpec:
    """logits = scale * (capped(multiplier * head(h) / divisor) + Markov bias)"""

    embedding_scale: float = 1.0
    multiplier: float = 1.0
    divisor: float = 1.0
    cap: float = 0.0  # z becomes cap * tanh(z / cap); 0 for none
    scale: float = 1.0


_KEYS = {
    "embedding_scale": "input_embedding_scale",
    "multiplier": "output_multiplier",
    "divisor": HEAD_DIVISOR_KEY,
    "cap": "final_logit_softcapping",
    "scale": "logit_scale",
}


def parse_logits(keys: Keys) -> LogitSpec:
    given = {
        name: key for name, key in _KEYS.items() if keys.find(key) not in (None, getattr(LogitSpec, name))
    }
    return LogitSpec(**{name: keys.positive(key) for name, key in given.items()})


def logit_keys(spec: LogitSpec) -> dict[str, Any]:
    return {
        key: getattr(spec, name)
        for name, key in _KEYS.items()
        if getattr(spec, name) != getattr(LogitSpec, name)
    }
