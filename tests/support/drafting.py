"""Feeding tiny drafters, and comparing what they give."""

import torch

from dspark.drafter.checks.synthetic import V41_TINY

WINDOW = V41_TINY.window


def random_taps(rows, seed=0):
    return torch.randn(rows, V41_TINY.tap_width, generator=torch.Generator().manual_seed(seed))


def feed(drafter, slot, taps, start=0):
    drafter.insert([slot] * len(taps), range(start, start + len(taps)), taps)


def fields(out, row=slice(None), n_out=None):
    return [field[row, :n_out].cpu() for field in (out.ids, out.confidences, out.margins)]


def assert_same_bits(got, expected):
    for left, right in zip(got, expected, strict=True):
        torch.testing.assert_close(left, right, atol=0, rtol=0)


def assert_same_values(got, expected):
    """What holds across graph keys where torch's CPU ops take part. The fixtures have no near ties."""
    assert expected[2].min() > 1e-3
    for left, right in zip(got, expected, strict=True):
        torch.testing.assert_close(left, right, atol=1e-4, rtol=0)
