"""A dense layer's attention sublayer: its weights, what it keeps of a context row, and its block output."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ....fused.types import Context, GroupedAttention, Listing, Norm
from ...model.parts import Parts, Product
from .config import DenseConfig
from .rotary import latent_score_factor

_SINKS = "attention_sink_bias"


class AttentionShapes(NamedTuple):
    tensors: dict[str, tuple[int, ...]]
    linears: dict[str, tuple[int, int]]  # (in, out)


class _Projection(NamedTuple):
    product: Product
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x) if self.bias is None else self.product(x) + self.bias


class SelfAttention(ABC):
    keys_and_values: _Projection
    heads: GroupedAttention
    _queries: _Projection

    def __init__(self, index: int, config: DenseConfig, parts: Parts) -> None:
        self._index, self._prefix, self._config = index, f"layers.{index}.self_attn", config
        self._ops, self._dtype = parts.ops, parts.dtype
        self._build(parts)
        self._output = self._projection(parts, "o_proj")
        # The products that read the rows given to `store`, and to a call.
        self.context_readers = [self.keys_and_values.product]
        self.block_readers = [self._queries.product, *self.context_readers]

    def store(
        self, x: Tensor, ring: Tensor, slots: Tensor, positions: Tensor, listing: Listing | None
    ) -> None:
        self._ops.store_keys_and_values(self.keys_and_values(x), self.heads, ring, slots, positions, listing)

    def __call__(
        self, x: Tensor, ring: Tensor, context: Context, positions: Tensor, table: Tensor | None
    ) -> Tensor:
        """From the block's normed rows to the sublayer's fp32 output [R, H]."""
        queries, kv = self._queries(x), self.keys_and_values(x)
        return self._output(self._attend(queries, kv, ring, context, positions, table))

    @staticmethod
    @abstractmethod
    def shapes(config: DenseConfig) -> AttentionShapes:
        """By their names within the sublayer, without biases and sinks."""

    @abstractmethod
    def _build(self, parts: Parts) -> None: ...

    def _attend(
        self,
        queries: Tensor,
        kv: Tensor,
        ring: Tensor,
        context: Context,
        positions: Tensor,
        table: Tensor | None,
    ) -> Tensor:
        return self._ops.attend_grouped(queries, kv, self.heads, ring, context, positions, table)

    def _projection(self, parts: Parts, *names: str) -> _Projection:
        paths = [f"{self._prefix}.{name}" for name in names]
        biases = [parts.tensor(f"{path}.bias") for path in paths if self._config.attention.bias]
        return _Projection(parts.linear(*paths), torch.cat(biases) if biases else None)

    def _norm(self, parts: Parts, name: str) -> Norm:
        return Norm(parts.tensor(f"{self._prefix}.{name}.weight"), self._config.norm_eps)

    def _heads(self, parts: Parts, query_norm: Norm | None, key_norm: Norm) -> GroupedAttention:
        spec, rotary = self._config.attention, self._config.rotary
        sliding_window = self._config.sliding_windows[self._index]
        return GroupedAttention(
            query_norm,
            key_norm,
            torch.tensor(rotary.frequencies, dtype=torch.float32, device=parts.device),
            sliding_window,
            causal=spec.sliding_causal if sliding_window else spec.full_causal,
            window_per_row=spec.window_per_row,
            interleaved=rotary.interleaved,
            value_scale=spec.value_scale,
            sinks=parts.tensor(f"{self._prefix}.{_SINKS}") if spec.sinks else None,
        )


class _GroupedSelfAttention(SelfAttention):
    """Qwen3's, or Gemma 4's. A ring row holds a position's keys, head by head, and then its values."""

    @staticmethod
    def shapes(config: DenseConfig) -> AttentionShapes:
        hidden, size = config.hidden_size, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        projections = dict.fromkeys(_key_and_value_names(config), (hidden, keys))
        return AttentionShapes(
            {"q_norm.weight": (size,), "k_norm.weight": (size,)},
            {"q_proj": (hidden, queries), **projections, "o_proj": (queries, hidden)},
        )

    def _build(self, parts: Parts) -> None:
        config = self._config
        # Rotation is linear, so scaled RoPE's magnitude can ride on the gains of the channels that turn.
        magnitudes = torch.ones(config.head_size, dtype=torch.float32, device=parts.device)
        magnitudes[: 2 * len(config.rotary.frequencies)] = config.rotary.magnitude
        query_norm, key_norm = (
            replace(norm, gain=norm.gain * magnitudes)
            for norm in (self._norm(parts, "q_norm"), self._norm(parts, "k_norm"))
        )
        self._queries = self._projection(parts, "q_proj")
        self.keys_and_values = self._projection(parts, *_key_and_value_names(config))
        self.heads = self._heads(parts, query_norm, key_norm)
        if config.attention.is_gemma:
            self.heads = replace(
                self.heads,
                values="keys" if config.attention.keys_are_values else "own",
                value_norm=Norm(torch.ones_like(magnitudes), config.norm_eps),
                scale=1.0,
            )


class _LatentSelfAttention(SelfAttention):
    """MLA. A ring row holds a position's latent and then the rotary key channels, which all heads share."""

    @staticmethod
    def shapes(config: DenseConfig) -> AttentionShapes:
        hidden, heads, sizes = config.hidden_size, config.heads, config.attention.latent
        assert sizes
        return AttentionShapes(
            {
                "q_a_layernorm.weight": (sizes.query_rank,),
                "kv_a_layernorm.weight": (sizes.rank,),
                # No linear, since its key rows are multiplied transposed.
                "kv_b_proj.weight": (heads * (sizes.key_size + sizes.value_size), sizes.rank),
            },
            {
                "q_a_proj": (hidden, sizes.query_rank),
                "q_b_proj": (sizes.query_rank, heads * (sizes.key_size + sizes.rotary_size)),
                "kv_a_proj_with_mqa": (hidden, config.head_size),
                "o_proj": (heads * sizes.value_size, hidden),
            },
        )

    def _build(self, parts: Parts) -> None:
        config, sizes = self._config, self._config.attention.latent
        assert sizes
        self._key_size = sizes.key_size
        self._queries, self._query_norm = (
            self._projection(parts, "q_a_proj"),
            self._norm(parts, "q_a_layernorm"),
        )
        self._query_heads = parts.linear(f"{self._prefix}.q_b_proj")
        self.keys_and_values = self._projection(parts, "kv_a_proj_with_mqa")
        self._up = parts.table(f"{self._prefix}.kv_b_proj.weight").unflatten(0, (config.heads, -1))
        self.heads = replace(
            self._heads(parts, None, self._norm(parts, "kv_a_layernorm")),
            values="latent",
            scale=latent_score_factor(config.rotary) / (sizes.key_size + sizes.rotary_size) ** 0.5,
        )

    def _attend(
        self,
        queries: Tensor,
        kv: Tensor,
        ring: Tensor,
        context: Context,
        positions: Tensor,
        table: Tensor | None,
    ) -> Tensor:
        ops, magnitude = self._ops, self._config.rotary.magnitude**2  # the keys' rides on the queries too
        queries = self._query_heads(ops.rms_norm(queries, self._query_norm, self._dtype, [self._query_heads]))
        queries = ops.absorb_queries(queries, self._up, self._key_size, magnitude, self._dtype)
        return ops.expand_values(
            super()._attend(queries, kv, ring, context, positions, table), self._up, self._key_size
        )


def build_attention(index: int, config: DenseConfig, parts: Parts) -> SelfAttention:
    return _kind(config)(index, config, parts)


def attention_shapes(config: DenseConfig, prefix: str) -> AttentionShapes:
    tensors, linears = _kind(config).shapes(config)
    if config.attention.bias:
        tensors |= {f"{name}.bias": (outputs,) for name, (_, outputs) in linears.items()}
    if config.attention.sinks:
        tensors[_SINKS] = (config.heads,)
    return AttentionShapes(
        {f"{prefix}.{name}": shape for name, shape in tensors.items()},
        {f"{prefix}.{name}": sizes for name, sizes in linears.items()},
    )


def _kind(config: DenseConfig) -> type[SelfAttention]:
    return _LatentSelfAttention if config.attention.latent else _GroupedSelfAttention


def _key_and_value_names(config: DenseConfig) -> tuple[str, ...]:
    return ("k_proj",) if config.attention.keys_are_values else ("k_proj", "v_proj")
