"""A student of the dense, Qwen3-style family."""

import torch
from torch import Tensor

from ...drafter.families.dense.config import DenseConfig
from ...drafter.families.dense.layout import MARKOV_EMBEDDING
from ...drafter.families.dense.model import DenseModel
from ...drafter.model.base import Model
from ...drafter.model.layout import DRAFT_TO_TARGET, KEPT_TOKENS
from ...fused.ops import REFERENCE_OPS
from ...fused.reference.grouped_attention import norm_and_rotate, ring_rows
from ...fused.types import Context, GroupedAttention
from .student import Student


def attend_grouped_by_text(
    queries: Tensor,
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    context: Context,
    positions: Tensor,
    table: None = None,
) -> Tensor:
    """The `attend_grouped` op for texts that fit the window and have equally many anchors, in slot order.

    The reference copies the window for each anchor. Here a text's anchors share one product.
    """
    assert not layer.causal
    (texts, window, _), width = ring.shape, len(layer.key_norm.gain)
    anchors, kv_heads = len(context.lasts) // texts, ring.shape[2] // (2 * width)
    depth = len(queries) // len(context.lasts)

    def by_head(rows: Tensor) -> Tensor:
        """To [texts, KV heads, anchors, the rows of a block that go with that head, width]."""
        return (
            rows.view(texts, anchors, depth, kv_heads, -1)
            .permute(0, 3, 1, 2, 4)
            .reshape(texts, kv_heads, anchors, -1, width)
        )

    rotated = norm_and_rotate(queries, layer.query_norm, layer, positions, ring.dtype)
    rotated = by_head(rotated * width**-0.5)
    own_keys, own_values = (by_head(half) for half in ring_rows(kv, layer, positions, ring.dtype).chunk(2, 1))
    keys, values = ring.view(texts, window, 2, kv_heads, width).permute(2, 0, 3, 1, 4)
    seen = torch.arange(window, device=ring.device) <= context.lasts.view(texts, 1, anchors, 1, 1)
    past = (rotated.flatten(2, 3) @ keys.mT).unflatten(2, (anchors, -1))
    weights = torch.cat([torch.where(seen, past, -torch.inf), rotated @ own_keys.mT], 4).softmax(4)
    out = (weights[..., :window].flatten(2, 3) @ values).view_as(rotated) + weights[..., window:] @ own_values
    return out.view(texts, kv_heads, anchors, depth, -1).permute(0, 2, 3, 1, 4).reshape(queries.shape)


class DenseStudent(Student):
    config: DenseConfig
    ops = REFERENCE_OPS.replacing(attend_grouped=attend_grouped_by_text)
    _TAP_PROJECTION, _WRITERS = "fc", ("o_proj", "down_proj")

    def export(self) -> dict[str, Tensor]:
        """speculators' format has a Markov row for every target token, and maps the vocabulary both ways."""
        tensors, kept = super().export(), self._draft_ids.cpu() >= 0
        rows = tensors[MARKOV_EMBEDDING]
        tensors[MARKOV_EMBEDDING] = rows.new_zeros(len(kept), rows.shape[1]).index_put_((kept,), rows)
        if kept.all():
            del tensors[DRAFT_TO_TARGET]
            return tensors
        return tensors | {KEPT_TOKENS: kept}

    def _model_and_context(self, taps: Tensor, positions: Tensor) -> tuple[Model, Tensor]:
        model = DenseModel(self.config, self, "none")
        x = model.main_x(taps)
        rows = [
            ring_rows(each.attention.keys_and_values(x), each.attention.heads, positions, self.dtype)
            for each in model.layers
        ]
        return model, torch.stack(rows)
