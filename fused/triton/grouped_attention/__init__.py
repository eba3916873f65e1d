"""Grouped-query attention, reading a ring or pages in place."""

from torch import Tensor

from ...types import Context, GroupedAttention, Listing
from . import general, plain


def store_keys_and_values(
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    slots: Tensor,
    positions: Tensor,
    listing: Listing | None = None,
) -> None:
    (plain.store if plain.serves(layer) else general.store)(kv, layer, ring, slots, positions, listing)


def attend_grouped(
    queries: Tensor,
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    context: Context,
    positions: Tensor,
    table: Tensor | None = None,
) -> Tensor:
    attend = plain.attend if plain.serves(layer) else general.attend
    return attend(queries, kv, layer, ring, context, positions, table)
