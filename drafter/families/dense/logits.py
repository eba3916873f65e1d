"""The scales at a dense drafter's two ends: on its embedding and on its logits."""

import logging
from dataclasses import dataclass
from typing import Any

from ...model.config import Config
from ..architectures import DRAFTER_SECTIONS, Architecture
from ..keys import Keys

log = logging.getLogger("dspark.drafter")

GEMMA_VOCABULARY = 262_144
HEAD_DIVISOR_KEY = "logits_mup_width_multiplier"  # a target's key, which comes with its head
EMBEDDING_SCALE_KEY = "input_embedding_scale"
_MOST_SCALE = 1e6  # far beyond real ones, and their products still fit fp32


@dataclass(frozen=True)
class LogitSpec:
    """logits = scale * (capped(multiplier * head(h) / divisor) + Markov bias)"""

    embedding_scale: float = 1.0
    multiplier: float = 1.0
    divisor: float = 1.0
    cap: float = 0.0  # z becomes cap * tanh(z / cap); 0 for none
    scale: float = 1.0


_KEYS = {
    "embedding_scale": EMBEDDING_SCALE_KEY,
    "multiplier": "output_multiplier",
    "divisor": HEAD_DIVISOR_KEY,
    "cap": "final_logit_softcapping",
    "scale": "logit_scale",
}


def parse_logits(keys: Keys, architecture: Architecture, hidden_size: int) -> LogitSpec:
    plain = LogitSpec(embedding_scale=hidden_size**0.5 if architecture.scales_embedding else 1.0)
    values = {name: keys.get(key, int, float, default=getattr(plain, name)) for name, key in _KEYS.items()}
    for name, value in values.items():
        if value != getattr(plain, name) and not 1 / _MOST_SCALE <= value <= _MOST_SCALE:
            raise keys.bad(_KEYS[name], f"is {value}; expected {1 / _MOST_SCALE:g} to {_MOST_SCALE:g}")
    return LogitSpec(**{name: float(value) for name, value in values.items()})


def logit_keys(spec: LogitSpec) -> dict[str, Any]:
    return {
        key: getattr(spec, name)
        for name, key in _KEYS.items()
        if getattr(spec, name) != getattr(LogitSpec, name)
    }


def lacks_embedding_scale(document: dict[str, Any], config: Config) -> bool:
    """Whether it has a cap, as Gemma's drafters do, and states no scale."""
    spec = getattr(config, "logits", LogitSpec())
    sections = [document, *(document.get(name) or {} for name in DRAFTER_SECTIONS)]
    is_stated = spec.embedding_scale != 1 or any(each.get(EMBEDDING_SCALE_KEY) for each in sections)
    return bool(spec.cap) and not is_stated


def inherited_embedding_scale(document: dict[str, Any], config: Config, target_type: Any) -> float | None:
    """A guess, for a drafter that borrows a Gemma target's embedding and states no scale.

    z-lab trains on Gemma's scaled embedding and copies its cap. SpecForge does neither.
    """
    if not lacks_embedding_scale(document, config) or not str(target_type).startswith("gemma"):
        return None
    log.warning(
        "assuming that this drafter was trained on its Gemma target's embedding times sqrt(hidden_size), as "
        "z-lab's are; if it accepts little, set %s to 1 in its config.json",
        EMBEDDING_SCALE_KEY,
    )
    return float(config.hidden_size**0.5)
