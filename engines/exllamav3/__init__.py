"""Drafts from a sidecar for exllamav3. Importing this loads neither exllamav3 nor torch."""

from .entry import with_sidecar

__all__ = ["with_sidecar"]
