"""What DFlash2 adds to a dense drafter: convolutions around each sublayer, and a selector of drafts."""

from dataclasses import dataclass
from typing import Any

from ....fused.types import CANDIDATES
from ...model.config import MAX_DEPTH, MAX_SIZE
from ..keys import Keys


@dataclass(frozen=True)
class ConvolutionSpec:
    rows: int  # that a kernel covers, its own included
    group_size: int  # channels that share a row's dynamic weight


@dataclass(frozen=True)
class SelectorSpec:
    rank: int
    top_k: int


def parse_convolution(keys: Keys, hidden_size: int) -> ConvolutionSpec | None:
    if not (rows := keys.integer("conv_kernel_size", 0, MAX_DEPTH, default=0)):
        keys.find("conv_group_size")  # idle, and no unknown key
        return None
    group_size = keys.integer("conv_group_size", 1, hidden_size)
    if hidden_size % group_size:
        raise keys.bad("conv_group_size", "must divide hidden_size")
    return ConvolutionSpec(rows, group_size)


def parse_selector(keys: Keys) -> SelectorSpec | None:
    if not (rank := keys.integer("selector_rank", 0, MAX_SIZE, default=0)):
        keys.find("selector_top_k")  # as above
        return None
    return SelectorSpec(rank, keys.integer("selector_top_k", 2, CANDIDATES))


def dflash2_keys(convolution: ConvolutionSpec | None, selector: SelectorSpec | None) -> dict[str, Any]:
    return {
        "conv_kernel_size": convolution and convolution.rows,
        "conv_group_size": convolution and convolution.group_size,
        "selector_rank": selector and selector.rank,
        "selector_top_k": selector and selector.top_k,
    }
