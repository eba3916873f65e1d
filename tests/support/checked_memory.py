"""A pytest plugin that finds what the interpreter's one-by-one programs and forgiving heap would hide."""

import numpy as np
import pytest
import torch

from .interpreter import INTERPRETED

_NOBODY, _SEVERAL = -1, -2


class _Argument:
    """Remembers which program wrote each element of a tensor, and which read it."""

    def __init__(self, tensor):
        self.start, self.end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        self._itemsize = tensor.itemsize
        self._writers, self._readers = np.full((2, tensor.numel()), _NOBODY, np.int32)

    def touch(self, addresses, program, *, writing):
        cells = (addresses - self.start) // self._itemsize
        writers, readers = self._writers[cells], self._readers[cells]
        unread = (readers == _NOBODY) | (readers == program)
        assert ((writers == _NOBODY) | (writers == program)).all(), "race: another program wrote this"
        if writing:
            assert unread.all(), "race: another program read this"
            self._writers[cells] = program
        else:
            self._readers[cells] = np.where(unread, program, _SEVERAL)


@pytest.fixture
def checked_memory(monkeypatch):
    """Fails a launch that leaves its tensors' bounds, or in which one program touches what another writes."""
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launch = GridExecutor.__call__
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    arguments = []

    def check(builder, pointers, mask, *, writing):
        addresses = pointers.data[mask.data].astype(np.int64)
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            argument = next((each for each in arguments if each.start <= low and high < each.end), None)
            assert argument, "out of bounds"
            argument.touch(
                addresses, np.ravel_multi_index(builder.grid_idx, builder.grid_dim), writing=writing
            )

    def checked_launch(self, *args, **kwargs):
        arguments[:] = [_Argument(value) for value in args if isinstance(value, torch.Tensor)]
        return launch(self, *args, **kwargs)

    def checked_load(self, pointers, mask, *rest):
        check(self, pointers, mask, writing=False)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, values, mask, *rest):
        check(self, pointers, mask, writing=True)
        return store(self, pointers, values, mask, *rest)

    monkeypatch.setattr(GridExecutor, "__call__", checked_launch)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)
