"""Seeded inputs for the CUDA back ends' tests, and the comparison with the reference."""

import torch

from dspark.exl3.backends.reference import ReferenceBackend
from dspark.exl3.formats.random import random_matrix
from dspark.exl3.interface import Expert

EXACT = ReferenceBackend("cpu", torch.float32)


def random_expert(format="exl3", hidden=128, inner=128, **options):
    sizes = ((hidden, inner), (hidden, inner), (inner, hidden))
    return Expert(*(random_matrix(format, *size, **options) for size in sizes))


def random_choices(rows, experts, top_k):
    return torch.rand(rows, experts).argsort()[:, :top_k].contiguous(), torch.rand(rows, top_k) + 0.1


def worst_row_error(actual, expected):
    """The largest relative L2 error of a row, or NaN if there is one."""
    assert (actual.dtype, actual.shape) == (torch.float32, expected.shape)
    return float(((actual.cpu().double() - expected).norm(dim=1) / expected.double().norm(dim=1)).max())


def reserved_share(tensors):
    """What torch's CUDA allocator would reserve for tensors of over 1 MiB, as a multiple of their size."""
    sizes = {t.untyped_storage()._cdata: t.untyped_storage().nbytes() / 2**20 for t in tensors}.values()
    reserved = sum(20 / (20 // mib) if mib < 10 else mib + -mib % 2 for mib in sizes)
    return reserved * 2**20 / sum(tensor.nbytes for tensor in tensors)
