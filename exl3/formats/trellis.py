"""The EXL3 format in plain torch: bits to states, states to values, and the Hadamard transform."""

from functools import cache
from typing import Literal

import torch
from torch import Tensor

Codebook = Literal["3inst", "mcg", "mul1"]

TILE = 16  # a tile is TILE x TILE weights
BLOCK = 128  # channels per Hadamard transform; stored sizes are multiples of it
CODEBOOKS: tuple[Codebook, ...] = ("3inst", "mcg", "mul1")
MULTIPLIERS: dict[Codebook, int] = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
CODEBOOK_RMS: dict[Codebook, float] = {"3inst": 1.2437, "mcg": 1.2441, "mul1": 1.0003}


def rates(codebook: Codebook) -> list[float]:
    """The bits per weight that a codebook allows."""
    return sorted([*range(1, 9), *((1.5, 2.5, 3.5) if codebook == "mul1" else ())])


def check_rate(bits: float, codebook: Codebook) -> None:
    if codebook not in CODEBOOKS:
        raise ValueError(f"unknown codebook {codebook!r}; choose from {', '.join(CODEBOOKS)}")
    if bits not in rates(codebook):
        allowed = ", ".join(f"{rate:g}" for rate in rates(codebook))
        raise ValueError(f"the {codebook} codebook takes {allowed} bits per weight, not {bits:g}")


def padded(features: int) -> int:
    return -(-features // BLOCK) * BLOCK


@cache
def codebook_values(codebook: Codebook) -> Tensor:
    """fp16 [65536], indexed by state."""
    hashed = torch.arange(1 << 16, device="cpu") * MULTIPLIERS[codebook]
    if codebook == "mul1":
        byte_sum = torch.stack([(hashed >> shift) & 0xFF for shift in (0, 8, 16, 24)]).sum(0)
        return ((887 * byte_sum - 452608) / 2**17).half()
    if codebook == "3inst":
        hashed += 64248484
    halves = ((hashed & 0x8FFF8FFF) ^ 0x3B603B60).to(torch.int32).view(torch.float16)
    return halves.view(-1, 2).float().sum(1).half()


@cache
def tile_cells() -> Tensor:
    """int64 [256]: the cell, as 16 * input + output, in which each ring position lands."""
    b = [(torch.arange(256, device="cpu") >> bit) & 1 for bit in range(8)]
    return TILE * (b[0] + 2 * b[3] + 4 * b[4] + 8 * b[1]) + b[5] + 2 * b[6] + 4 * b[7] + 8 * b[2]


def _state_ends(bits: float) -> Tensor:
    """int64 [256]: the ring bit just past each position's state."""
    return torch.arange(1, 257) * round(2 * bits) // 2


def _swap_pairs(halves: Tensor) -> Tensor:
    """The ring chains little-endian 32-bit words, so it visits the int16s in the order 1, 0, 3, 2, ..."""
    return halves.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


def _read_states(trellis: Tensor, ends: Tensor) -> Tensor:
    length = trellis.shape[-1]
    starts = ((ends - 16) % (16 * length)).to(trellis.device)
    ring = _swap_pairs(trellis).int()
    windows = (ring << 16) | (ring.roll(-1, -1) & 0xFFFF)
    states = windows.gather(-1, (starts // 16).expand(*trellis.shape[:-1], -1))
    return states.bitwise_right_shift_((16 - starts % 16).int()).bitwise_and_(0xFFFF)


def unpack_states(trellis: Tensor) -> Tensor:
    """int16 [..., 16 * bits] to int32 [..., 256], in ring order."""
    return _read_states(trellis, _state_ends(trellis.shape[-1] / 16))


def pack_states(states: Tensor, bits: float) -> Tensor:
    """The inverse of `unpack_states`, for states that continue one another round the ring."""
    ends = _state_ends(bits)
    ring_bits = torch.arange(int(ends[-1]))
    owners = torch.searchsorted(ends, ring_bits, right=True)
    digits = (states[..., owners] >> (ends[owners] - 1 - ring_bits).int()) & 1
    ring = (digits.unflatten(-1, (-1, 16)) << torch.arange(15, -1, -1, dtype=torch.int32)).sum(-1)
    return _swap_pairs(ring.to(torch.int16))


def decode_inner(trellis: Tensor, codebook: Codebook) -> Tensor:
    """int16 [k/16, n/16, 16 * bits] to fp16 [k, n]: the matrix between the two Hadamard transforms."""
    bands, columns, length = trellis.shape
    states = _read_states(trellis, _state_ends(length / 16)[tile_cells().argsort()])
    values = codebook_values(codebook).to(trellis.device).index_select(0, states.flatten())
    return values.view(bands, columns, TILE, TILE).transpose(1, 2).reshape(bands * TILE, columns * TILE)


@cache
def _sylvester() -> Tensor:
    signs = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    while len(signs) < BLOCK:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return signs / BLOCK**0.5


def hadamard(x: Tensor) -> Tensor:
    """The orthonormal transform of each run of 128 along the last dimension. It is its own inverse."""
    return (x.reshape(-1, BLOCK) @ _sylvester().to(x, copy=True)).view(x.shape)
