"""Grouped-query attention, reading the ring in place."""

from torch import Tensor

from ...types import Context, GroupedAttention
from . import general, plain


def store_keys_and_values(
    kv: Tensor, layer: GroupedAttention, ring: Tensor, slots: Tensor, positions: Tensor
) -> None:
    (plain.store if plain.serves(layer) else general.store)(kv, layer, ring, slots, positions)


def attend_grouped(
    queries: Tensor, kv: Tensor, layer: GroupedAttention, ring: Tensor, context: Context, positions: Tensor
) -> Tensor:
    attend = plain.attend if plain.serves(layer) else general.attend
    return attend(queries, kv, layer, ring, context, positions)
