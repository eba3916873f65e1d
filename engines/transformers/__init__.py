"""Speculative decoding of a transformers causal LM against a DSpark sidecar."""

from ._engine import Engine
from ._results import Completion, Token
from ._sampling import Sampling

__all__ = ["Completion", "Engine", "Sampling", "Token"]
