"""A dense layer's attention sublayer: its weights, what it keeps of a context row, and its block output."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....fused.types import Context, GroupedAttention, Norm
from ...model.parts import Parts
from .config import DenseConfig


class AttentionShapes(NamedTuple):
    tensors: dict[str, tuple[int, ...]]
    linears: dict[str, tuple[int, int]]  # (in, out)


def attention_shapes(config: DenseConfig, prefix: str) -> AttentionShapes:
    hidden, size = config.hidden_size, config.head_size
    queries, keys = config.heads * size, config.kv_heads * size
    return AttentionShapes(
        {f"{prefix}.q_norm.weight": (size,), f"{prefix}.k_norm.weight": (size,)},
        {
            f"{prefix}.q_proj": (hidden, queries),
            f"{prefix}.k_proj": (hidden, keys),
            f"{prefix}.v_proj": (hidden, keys),
            f"{prefix}.o_proj": (queries, hidden),
        },
    )


class SelfAttention:
    """A ring row holds a position's keys, head by head, and then its values."""

    def __init__(self, index: int, config: DenseConfig, parts: Parts) -> None:
        prefix, sliding_window = f"layers.{index}.self_attn", config.sliding_windows[index]

        def head_norm(name: str) -> Norm:
            """Rotation is linear, so scaled RoPE's magnitude can ride on the gain."""
            return Norm(parts.tensor(f"{prefix}.{name}.weight") * config.rotary.magnitude, config.norm_eps)

        self._ops = parts.ops
        self._queries = parts.linear(f"{prefix}.q_proj")
        self.keys_and_values = parts.linear(f"{prefix}.k_proj", f"{prefix}.v_proj")
        self._output = parts.linear(f"{prefix}.o_proj")
        self.heads = GroupedAttention(
            head_norm("q_norm"),
            head_norm("k_norm"),
            torch.tensor(config.rotary.frequencies, dtype=torch.float32, device=parts.device),
            sliding_window,
            causal=config.attention.sliding_causal if sliding_window else config.attention.full_causal,
        )
        # The products that read the rows given to `store`, and to a call.
        self.context_readers = [self.keys_and_values]
        self.block_readers = [self._queries, self.keys_and_values]

    def store(self, x: Tensor, ring: Tensor, slots: Tensor, positions: Tensor) -> None:
        self._ops.store_keys_and_values(self.keys_and_values(x), self.heads, ring, slots, positions)

    def __call__(self, x: Tensor, ring: Tensor, context: Context, positions: Tensor) -> Tensor:
        """From the block's normed rows to the sublayer's fp32 output [R, H]."""
        queries, kv = self._queries(x), self.keys_and_values(x)
        return self._output(self._ops.attend_grouped(queries, kv, self.heads, ring, context, positions))
