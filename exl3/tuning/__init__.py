"""Choices that are made by timing on the user's own card, and remembered."""

from .tuner import DEFAULT_SECONDS, Tuner, tuner_for

__all__ = ["DEFAULT_SECONDS", "Tuner", "tuner_for"]
