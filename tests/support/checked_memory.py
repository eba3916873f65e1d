"""A pytest plugin that finds what the interpreter's one-by-one programs and forgiving heap would hide."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from .interpreter import INTERPRETED

_NOBODY, _SEVERAL = -1, -2


class _Argument:
    """Remembers who wrote each element of a tensor, and who read it."""

    def __init__(self, tensor):
        self.start = tensor.data_ptr()
        span = (
            sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
        )
        self.end, self._itemsize = self.start + span * tensor.itemsize, tensor.itemsize
        self._writers, self._readers = np.full((2, span), _NOBODY, np.int32)

    def touch(self, addresses, actor, earlier, *, writing):
        cells = (addresses - self.start) // self._itemsize
        writers, readers = self._writers[cells], self._readers[cells]
        unread = np.isin(readers, earlier)
        assert np.isin(writers, earlier).all(), "race: another program wrote this"
        if writing:
            assert unread.all(), "race: another program read this"
            self._writers[cells] = actor
        else:
            self._readers[cells] = np.where(unread, actor, _SEVERAL)


class _Launch:
    """An actor is a program from one atomic operation to the next. Atomics on one address order them."""

    def __init__(self, tensors):
        self._arguments = [_Argument(tensor) for tensor in tensors if tensor.numel()]
        self._program, self._actor, self._earlier = None, _NOBODY, set()
        self._released = defaultdict(set)

    def touch(self, program, addresses, *, writing):
        self._enter(program)
        while addresses.size:
            argument = next((each for each in self._arguments if each.start <= addresses[0] < each.end), None)
            assert argument, "out of bounds"
            inside = (argument.start <= addresses) & (addresses < argument.end)
            argument.touch(addresses[inside], self._actor, [*self._earlier], writing=writing)
            addresses = addresses[~inside]

    def arrive(self, program, addresses):
        self.touch(program, addresses, writing=False)
        for address in addresses:
            self._released[address] |= self._earlier
        self._actor += 1
        self._earlier = self._earlier.union(
            [self._actor], *(self._released[address] for address in addresses)
        )

    def _enter(self, program):
        if program != self._program:
            self._program, self._actor = program, self._actor + 1
            self._earlier = {_NOBODY, self._actor}


@pytest.fixture
def checked_memory(monkeypatch):
    """Fails a launch that leaves its tensors' bounds, or in which one program touches what another writes
    without a counter between them. The tensors of every live matrix table count as its own."""
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    from dspark.exl3.backends.triton.table import Table

    launch, build, count = GridExecutor.__call__, Table.__init__, InterpreterBuilder.create_atomic_rmw
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    weights, running = [], None

    def addresses(pointers, mask):
        return pointers.data[mask.data.astype(bool)].astype(np.int64)

    def noted_build(self, *args, **kwargs):
        build(self, *args, **kwargs)
        weights.extend(self._tensors)

    def checked_launch(self, *args, **kwargs):
        nonlocal running
        running = _Launch([leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)] + weights)
        return launch(self, *args, **kwargs)

    def checked_load(self, pointers, mask, *rest):
        running.touch(self.grid_idx, addresses(pointers, mask), writing=False)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, values, mask, *rest):
        running.touch(self.grid_idx, addresses(pointers, mask), writing=True)
        return store(self, pointers, values, mask, *rest)

    def checked_count(self, operation, pointers, values, mask, *rest):
        running.arrive(self.grid_idx, addresses(pointers, mask))
        return count(self, operation, pointers, values, mask, *rest)

    monkeypatch.setattr(Table, "__init__", noted_build)
    monkeypatch.setattr(GridExecutor, "__call__", checked_launch)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)
    monkeypatch.setattr(InterpreterBuilder, "create_atomic_rmw", checked_count)
