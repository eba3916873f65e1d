"""The quantiser's trellis search on a GPU, by exllamav3's kernels. Everything around it stays on the CPU."""

import torch
from torch import Tensor

from ..backends.native.viterbi import nearest_states
from ..formats.trellis import Codebook, codebook_values, pack_states, unpack_states

_ODD_POSITIONS = 0xAAAA  # which of every 16 positions take the extra bit of a half rate
_TILES_AT_ONCE = 128  # each takes up to 16 MiB of scratch
_PROBE_TILES = 16
_PROBE_EXCESS = 1.1  # its costs are fp16, so it may choose other paths than ours


class GpuSearch:
    """Like `nearest_states`. Construction checks it against that at each rate, on the user's own card."""

    def __init__(self, device: torch.device, rates: set[float], codebook: Codebook) -> None:
        from ..backends.exllamav3.extension import (  # its package imports Triton
            extension_is_built,
            load_extension,
        )

        self._device = device
        self._scratch_key: tuple[float, Codebook] | None = None
        self._scratch: tuple[Tensor, ...] = ()
        if not extension_is_built():
            raise ValueError("quantising on a GPU needs exllamav3's extension, and none is built")
        self._extension = load_extension()
        try:
            for bits in sorted(rates):
                self._check(bits, codebook)
        except (RuntimeError, AttributeError, TypeError) as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"exllamav3's quantiser fails on {device}: {reason}") from error

    def __call__(self, tiles: Tensor, bits: float, codebook: Codebook) -> Tensor:
        if self._scratch_key != (bits, codebook):
            self._scratch_key, self._scratch = None, ()  # freed before the next is allocated
            self._scratch_key, self._scratch = (bits, codebook), self._new_scratch(bits, codebook)
        targets = tiles.to(self._device, torch.float32).contiguous()
        states = torch.zeros_like(targets, dtype=torch.int16)
        tensors = targets, torch.zeros_like(targets), states, *self._scratch
        if bits % 1:
            self._extension.quantize_tiles_frac(*tensors, int(bits), _ODD_POSITIONS)
        else:
            self._extension.quantize_tiles(*tensors, int(bits), codebook == "mcg", codebook == "mul1")
        return states.cpu().int() & 0xFFFF

    def _new_scratch(self, bits: float, codebook: Codebook) -> tuple[Tensor, Tensor]:
        """Costs and history in the general kernels' layout. The tuned ones take it too, as plain bytes."""
        nodes = 1 << (16 - int(bits))
        return (
            torch.zeros(_TILES_AT_ONCE, 2, nodes, dtype=torch.float16, device=self._device),
            torch.zeros(_TILES_AT_ONCE, 256, nodes, dtype=torch.int16, device=self._device),
        )

    def _check(self, bits: float, codebook: Codebook) -> None:
        tiles = 0.8 * torch.randn(_PROBE_TILES, 256, generator=torch.Generator().manual_seed(0))

        def error(states: Tensor) -> float:
            stored = unpack_states(pack_states(states, bits))
            return float((codebook_values(codebook)[stored] - tiles).square().mean())

        theirs, ours = error(self(tiles, bits, codebook)), error(nearest_states(tiles, bits, codebook))
        if theirs > _PROBE_EXCESS * ours:
            raise ValueError(
                f"exllamav3's quantiser is wrong on {self._device}: at {bits:g} bits its squared error is "
                f"{theirs:.2g}, and the CPU's is {ours:.2g}"
            )
