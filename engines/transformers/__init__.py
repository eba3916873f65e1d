"""Speculative decoding of a transformers causal LM against a DSpark sidecar."""

from ..prompt import Prompt
from .engine import Engine
from .results import Completion, Token
from .sampling import Sampling

__all__ = ["Completion", "Engine", "Prompt", "Sampling", "Token"]
