"""A pytest plugin that gives Triton's interpreter a card's bf16, to test the serving profile without a card.

Its `dtype` fixture runs each test in fp32 and bf16. It also spares the interpreter some work that no result
depends on. On a card it changes nothing.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from .interpreter import INTERPRETED


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def mended_interpreter(monkeypatch):
    if not INTERPRETED:
        yield
        return
    from triton.runtime import interpreter

    _mend_bf16(interpreter, monkeypatch)
    _mend_loop_bounds(interpreter, monkeypatch)
    _patch_language_once_a_launch(interpreter, monkeypatch)
    builder = interpreter.interpreter_builder  # it builds overflow checks that only debug mode looks at
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    with np.errstate(all="ignore"):  # tests feed NaN and infinity on purpose
        yield


def _mend_bf16(interpreter, monkeypatch):
    """As it comes, it truncates when it casts to bf16, and its `tl.dot` multiplies the bit patterns."""
    import triton.language as tl

    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        nearest = torch.from_numpy(widened(source).data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(nearest.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(self, left, right, total, *options):
        if left.dtype.scalar != tl.bfloat16:
            return dot(self, left, right, total, *options)
        # In fp64, because tensor cores treat all rows alike and BLAS does not.
        product = widened(left).data.astype(np.float64) @ widened(right).data
        return interpreter.TensorHandle((product + total.data).astype(np.float32), tl.float32)

    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(builder, "create_dot", widening_dot)


def _mend_loop_bounds(interpreter, monkeypatch):
    """Triton 3.6 calls `int` on an array of one element, which NumPy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)


def _patch_language_once_a_launch(interpreter, monkeypatch):
    """It patches all of `triton.language` anew at every call within a kernel, which is most of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        names = frozenset(function.__globals__.keys() & {"tl", "core"})
        if names in patched:
            return None
        patched.add(names)
        return patch(function)

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
