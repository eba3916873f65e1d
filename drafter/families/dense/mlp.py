"""A dense drafter's gated MLP."""

import math
from dataclasses import dataclass
from typing import Any

from ....fused.types import SWIGLU, Gating
from ..keys import Keys

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2 x)
_CLAMPED = "swigluoai"
_GATINGS = {"silu": SWIGLU, "gelu_pytorch_tanh": Gating(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)}
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


@dataclass(frozen=True)
class MlpSpec:
    activation: str = "silu"  # of the gate, by transformers' name
    alpha: float | None = None  # these two are swigluoai's alone
    limit: float | None = None

    @property
    def gating(self) -> Gating:
        if self.alpha is None:
            return _GATINGS[self.activation]
        return Gating(self.alpha, up_offset=1.0, limit=self.limit)


def parse_mlp(keys: Keys) -> MlpSpec:
    activation = keys.choice("hidden_act", *_GATINGS, *_SYNONYMS, _CLAMPED)
    if activation == _CLAMPED:
        return MlpSpec(activation, keys.positive("swiglu_alpha"), keys.positive("swiglu_limit"))
    return MlpSpec(_SYNONYMS.get(activation, activation))


def mlp_keys(spec: MlpSpec) -> dict[str, Any]:
    clamped = {} if spec.alpha is None else {"swiglu_alpha": spec.alpha, "swiglu_limit": spec.limit}
    return {"hidden_act": spec.activation, **clamped}
