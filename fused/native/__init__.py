"""The ops that go with the native CPU products: the references, but for the one that torch does slowly."""

import torch
from torch import Tensor

from ...exl3.launch import launch_native
from ..ops import Ops
from ..types import MixSite, Norm, Readers, Streams
from . import _streams, dense


def enter_sublayer(
    streams: Streams, output: Tensor, site: MixSite, norm: Norm, carry: bool = True, readers: Readers = ()
) -> tuple[Streams, Tensor]:
    (rows, copies, hidden), dtype = streams.values.shape, streams.values.dtype
    floats = (*streams[1:], output, site.fn, site.base, site.scale, norm.gain)
    mixes = copies * (2 + copies)
    sizes = [rows * copies] * 2 + [rows * copies**2, rows * hidden, mixes * copies * hidden, mixes, 3, hidden]
    if [tensor.numel() for tensor in floats] != sizes or any(t.dtype != torch.float32 for t in floats):
        raise ValueError(
            f"the mixes, output, site and gain must be fp32 and fit {rows, copies, hidden} streams"
        )
    streams = Streams(*(tensor.contiguous() for tensor in streams))
    fresh = Streams(*map(torch.empty_like, streams))
    normed, scratch = output.new_empty(rows, hidden, dtype=dtype), output.new_empty(copies + 1, hidden)
    tensors = (*streams, *fresh, *(tensor.contiguous() for tensor in floats[3:]), normed, scratch)
    flags = (dtype == torch.bfloat16, carry)
    settings = (rows, hidden, copies, site.sinkhorn_iterations, *flags, site.floor, norm.eps)
    launch_native("enter_sublayer", _call, tensors, settings)
    return fresh, normed


def _call(tensors: tuple[Tensor, ...], settings: tuple[float, ...]) -> None:
    _streams.enter_sublayer(*(tensor.data_ptr() for tensor in tensors), *settings)


class NativeOps(Ops):
    name = "native"
    enter_sublayer = staticmethod(enter_sublayer)
    store_keys_and_values = staticmethod(dense.store_keys_and_values)
    attend_grouped = staticmethod(dense.attend_grouped)


NATIVE_OPS = NativeOps()
