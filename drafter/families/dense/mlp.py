"""A dense drafter's gated MLP."""

from dataclasses import dataclass
from typing import Any

from ..keys import Keys


@dataclass(frozen=True)
class MlpSpec:
    activation: str = "silu"  # of the gate, by transformers' name


def parse_mlp(keys: Keys) -> MlpSpec:
    return MlpSpec(activation=keys.get("hidden_act", str, default="silu"))


def mlp_keys(spec: MlpSpec) -> dict[str, Any]:
    return {"hidden_act": spec.activation}
