"""The maths of the dense drafter: Qwen3's layers, with keys and values from the taps as well as the block."""

import torch
from torch import Tensor

from ....fused.reference.residual import finished
from ....fused.types import Context, Convolution, KvFormat, Listing, Norm, Readers, Sandwich, Selector
from ...model.base import Model, Observer, Paged, unobserved
from ...model.heads import (
    Affine,
    FusedPicker,
    Picker,
    ScaledPicker,
    SelectorPicker,
    StatefulMarkov,
    StepwisePicker,
)
from ...model.parts import Parts
from .config import DenseConfig
from .layout import (
    CODEBOOKS,
    CONFIDENCE,
    HEAD,
    MARKOV_EMBEDDING,
    MARKOV_MIXERS,
    MARKOV_PROJECTION,
    SELECTOR_PROJECTION,
)
from .norms import with_gains
from .self_attention import build_attention


def _norm(name: str, config: DenseConfig, parts: Parts) -> Norm:
    return Norm(parts.tensor(f"{name}.weight"), config.norm_eps)


class _Frame:
    """What stands between the residual and a sublayer: a norm, and in some families more on either side."""

    def __init__(self, norm: Norm, readers: Readers, sandwich: Sandwich | None = None) -> None:
        self.norm, self.readers, self._sandwich = norm, readers, sandwich  # `readers` read the normed rows

    def enter(self, normed: Tensor, depth: int) -> tuple[Tensor, Sandwich | Convolution | None]:
        """The sublayer's input, and how to finish its output."""
        return normed, self._sandwich


class _ConvolvingFrame(_Frame):
    def __init__(self, norm: Norm, readers: Readers, name: str, parts: Parts) -> None:
        self._base, self._project = (
            parts.tensor(f"{name}.base_kernel"),
            parts.linear(f"{name}.kernel_projection"),
        )
        self._convolve, self._sublayer_readers = parts.ops.convolve, readers
        super().__init__(norm, [self._project])

    def enter(self, normed: Tensor, depth: int) -> tuple[Tensor, Convolution]:
        convolution = Convolution(self._base, self._project(normed), depth)
        return self._convolve(normed, convolution, self._sublayer_readers), convolution


class _Layer:
    def __init__(self, index: int, config: DenseConfig, parts: Parts) -> None:
        prefix = f"layers.{index}"
        self.attention = build_attention(index, config, parts)
        self.gate_and_up = parts.linear(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj")
        self.down = parts.linear(f"{prefix}.mlp.down_proj")

        def norm(name: str) -> Norm:
            return _norm(f"{prefix}.{name}_layernorm", config, parts)

        attention, mlp = (
            (norm("input"), self.attention.block_readers),
            (norm("post_attention"), [self.gate_and_up]),
        )
        self.attention_frame, self.mlp_frame = _Frame(*attention), _Frame(*mlp)
        if config.convolution:
            self.attention_frame = _ConvolvingFrame(*attention, f"{prefix}.attention_conv", parts)
            self.mlp_frame = _ConvolvingFrame(*mlp, f"{prefix}.mlp_conv", parts)
        elif config.norms.sandwich:  # here the post-attention norm is what its name says
            self.attention_frame = _Frame(*attention, Sandwich(norm("post_attention")))
            closing = Sandwich(norm("post_feedforward"), parts.tensor(f"{prefix}.layer_scalar"))
            self.mlp_frame = _Frame(norm("pre_feedforward"), [self.gate_and_up], closing)


class DenseModel(Model):
    def __init__(self, config: DenseConfig, parts: Parts, kv_format: KvFormat) -> None:
        parts = with_gains(parts, config.norms)
        super().__init__(parts, HEAD, "fc", _norm("hidden_norm", config, parts))
        self._config, self._gating = config, config.mlp.gating
        self._tap_gains = None
        if config.norms.each_tap:
            taps = range(len(config.tap_layers))
            self._tap_gains = torch.cat([parts.tensor(f"fc_norm.{tap}.weight") for tap in taps])
            self._unit_norm = Norm(self._tap_gains.new_ones(config.hidden_size), config.norm_eps)
        self.embedding = parts.embedding()
        scale = torch.tensor(config.logits.embedding_scale, device="cpu")
        self._embedding_scale = scale.to(parts.dtype).item()  # Gemma's trainers round the factor itself
        self._noise_row = self.embed(torch.tensor([config.noise_token]))[0]
        self.layers = [_Layer(index, config, parts) for index in range(config.stages)]
        self._final_frame = _Frame(_norm("norm", config, parts), [])
        self.picker = _picker(config, parts)
        if config.logits.scale != 1:
            self.picker = ScaledPicker(self.picker, config.logits.scale, config.confidence_head)

    def main_x(self, taps: Tensor, readers: Readers = ()) -> Tensor:
        if self._tap_gains is not None:
            each = self._ops.rms_norm(taps.view(-1, self._config.hidden_size), self._unit_norm, self._dtype)
            taps = (each.view_as(taps) * self._tap_gains).to(self._dtype)
        return super().main_x(taps, readers)

    def base_logits(self, normed: Tensor) -> Tensor:
        base, spec = self.head(normed), self._config.logits
        multiplier = spec.multiplier / spec.divisor
        return self._ops.scale_logits(base, multiplier, spec.cap) if multiplier != 1 or spec.cap else base

    def insert(
        self, ring: Tensor, slots: Tensor, positions: Tensor, taps: Tensor, paged: Paged | None = None
    ) -> None:
        x = self.main_x(taps, [reader for layer in self.layers for reader in layer.attention.context_readers])
        for layer, cells, pages in self._homes(ring, paged):
            if pages:
                layer.attention.store(x, cells, pages.pages, positions, Listing(pages.table, pages.owners))
            else:
                layer.attention.store(x, cells, slots, positions, None)

    def run_block(
        self,
        ring: Tensor,
        context: Context,
        anchor_rows: Tensor,
        last_position: Tensor,
        depth: int,
        n_out: int,
        observe: Observer = unobserved,
        paged: Paged | None = None,
    ) -> tuple[Tensor, Tensor]:
        config, ops = self._config, self._ops
        frames = [*(layer.attention_frame for layer in self.layers), self._final_frame]
        block = anchor_rows, self._noise_row, context.lasts, last_position, depth
        residual, x, positions = ops.embed_block(
            *block, frames[0].norm, self._dtype, frames[0].readers, self._embedding_scale
        )
        for index, (layer, cells, pages) in enumerate(self._homes(ring, paged)):
            seen, table = (context._replace(starts=pages.starts), pages.table) if pages else (context, None)
            attention_in, finish = layer.attention_frame.enter(x, depth)
            output, frame = layer.attention(attention_in, cells, seen, positions, table), layer.mlp_frame
            residual, x = ops.add_and_norm(residual, output, None, frame.norm, frame.readers, finish)
            if observe is not unobserved:
                observe(f"stage{index}.attn_in", attention_in)
                observe(f"stage{index}.attn_out", finished(output, None, finish, self._dtype).float())

            mlp_in, finish = frame.enter(x, depth)
            inner, scales = ops.swiglu(layer.gate_and_up(mlp_in), self._dtype, [layer.down], self._gating)
            output, frame = layer.down(inner), frames[index + 1]
            residual, x = ops.add_and_norm(residual, output, scales, frame.norm, frame.readers, finish)
            if observe is not unobserved:
                observe(f"stage{index}.ffn_in", mlp_in)
                observe(f"stage{index}.ffn_out", finished(output, scales, finish, self._dtype).float())
        first = config.first_draft_row
        normed = x.unflatten(0, (-1, depth))[:, first : first + n_out].flatten(0, 1).contiguous()
        return normed, normed

    def _homes(self, ring: Tensor, paged: Paged | None) -> list[tuple[_Layer, Tensor, Paged | None]]:
        """Each layer with its own ring, or with its plane of the pool."""
        rings, planes = iter(ring.unbind()), iter(paged.pool.unbind() if paged else ())
        return [
            (layer, next(planes), paged) if paged and is_paged else (layer, next(rings), None)
            for layer, is_paged in zip(self.layers, self._config.paged_stages, strict=True)
        ]


def _picker(config: DenseConfig, parts: Parts) -> Picker:
    kind = config.markov_kind
    if config.selector:
        selector = Selector(parts.table(CODEBOOKS[0]), parts.table(CODEBOOKS[1]), config.selector.top_k)
        return SelectorPicker(selector, parts.linear(SELECTOR_PROJECTION), parts.ops.select_drafts)
    if kind == "vanilla":
        return FusedPicker(parts, confidence_head=config.confidence_head)

    def affine(name: str) -> Affine:
        return Affine(parts.linear(name), parts.tensor(f"{name}.bias"))

    markov = None
    if kind != "none":
        embedding, projection = parts.table(MARKOV_EMBEDDING), parts.linear(MARKOV_PROJECTION)
        markov = StatefulMarkov(kind, embedding, affine(MARKOV_MIXERS[kind]), projection)
    confidence = affine(CONFIDENCE) if config.confidence_head else None
    return StepwisePicker(
        markov, confidence, config.confidence_reads_markov, parts.target_ids(), parts.ops.sample_draft
    )
