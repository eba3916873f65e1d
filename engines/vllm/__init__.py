"""The vLLM plugin. vLLM finds it by entry point, and its speculative config switches it on."""

from .entry import register

__all__ = ["register"]
