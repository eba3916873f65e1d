"""Picks the ops that go with a matrix back end. Only the chosen ones are imported."""

from .ops import REFERENCE_OPS, Ops


def select_ops(backend_name: str) -> Ops:
    if backend_name in ("triton", "exllamav3"):
        from .triton import TRITON_OPS

        return TRITON_OPS
    if backend_name.startswith("native"):
        from .native import NATIVE_OPS

        return NATIVE_OPS
    return REFERENCE_OPS
