"""exllamav3's quantiser kernels, on the CPU: it insists on what the real ones check, and gives states in
their form."""

import torch

from dspark.exl3.backends.native.viterbi import nearest_states
from dspark.exl3.formats.trellis import codebook_values

from .exllamav3_stand_in import _codebook, _expect


def quantize_tiles(input_tiles, output_tiles, output_indices, temp_costs, temp_edges, K, mcg, mul1, /):
    assert type(K) is int
    assert type(mcg) is type(mul1) is bool
    _search(input_tiles, output_tiles, output_indices, temp_costs, temp_edges, K, _codebook(mcg, mul1))


def quantize_tiles_frac(input_tiles, output_tiles, output_indices, temp_costs, temp_edges, KA, MASK, /):
    assert type(KA) is int
    assert (KA, MASK) in [(1, 0xAAAA), (2, 0xAAAA), (3, 0xAAAA)]
    _search(input_tiles, output_tiles, output_indices, temp_costs, temp_edges, KA + 0.5, "mul1")


def _search(tiles, values, states, costs, history, bits, codebook):
    count, at_once, nodes = len(tiles), len(costs), 65536 >> int(bits)
    assert at_once > 0
    _expect(tiles, torch.float32, count, 256)
    _expect(values, torch.float32, count, 256)
    _expect(states, torch.int16, count, 256)
    _expect(costs, torch.float16, at_once, 2, nodes)
    _expect(history, torch.int16, at_once, 256, nodes)
    found = nearest_states(tiles.half(), bits, codebook)
    states.copy_(found.to(torch.int16))  # half of them come out negative
    values.copy_(codebook_values(codebook)[found])
