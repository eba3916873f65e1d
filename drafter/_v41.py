"""The maths of DeepSeek-V4.1's drafter. It knows nothing of graphs, sockets or back ends."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..fused._types import Context, Drafts, Draw, KvFormat, KvRecord, MixSite, Norm, SamplingControls
from ._config import V41Config
from ._parts import Parts

Observer = Callable[[str, Tensor], None]


def _ignore(name: str, value: Tensor) -> None:
    pass


class _Stage:
    """One attention sublayer and one mixture of experts."""

    def __init__(self, index: int, config: V41Config, parts: Parts, record: KvRecord) -> None:
        prefix = f"mtp.{index}"
        self._label, self._config, self._record = f"stage{index}", config, record
        self._ops, self._dtype = parts.ops, parts.dtype

        def norm(name: str) -> Norm:
            return Norm(parts.tensor(f"{prefix}.{name}.weight"), config.norm_eps)

        def site(name: str) -> MixSite:
            fn, base, scale = (parts.tensor(f"{prefix}.{name}_{part}") for part in ("fn", "base", "scale"))
            return MixSite(fn, base, scale, config.sinkhorn_iterations, config.mix_floor)

        self.attention_entry = site("hc_attn"), norm("attn_norm")
        self._query_and_kv = parts.linear(f"{prefix}.attn.wq_a", f"{prefix}.attn.wkv")
        self._latent_norms = norm("attn.q_norm"), norm("attn.kv_norm")
        self._queries = parts.linear(f"{prefix}.attn.wq_b")
        self._sinks = parts.tensor(f"{prefix}.attn.attn_sink")
        self._reduce_groups = parts.grouped_linear(f"{prefix}.attn.wo_a", config.output_groups)
        self._output = parts.linear(f"{prefix}.attn.wo_b")

        self.experts_entry = site("hc_ffn"), norm("ffn_norm")
        self._router = parts.linear(f"{prefix}.ffn.gate")
        self._router_bias = parts.tensor(f"{prefix}.ffn.gate.bias")
        self._experts = parts.expert_bank(f"{prefix}.ffn")

    def attention(
        self, x: Tensor, ring: Tensor, context: Context, positions: Tensor, observe: Observer
    ) -> Tensor:
        latent, block_kv = self._ops.split_query_and_kv(
            self._query_and_kv(x), *self._latent_norms, self._record, positions, self._dtype
        )
        heads = self._ops.attend(
            self._queries(latent), block_kv, ring, context, positions, self._record.frequencies, self._sinks
        )
        output = self._output(self._reduce_groups(heads))
        observe(f"{self._label}.attn_out", output)
        return output

    def experts(self, x: Tensor, observe: Observer) -> Tensor:
        config = self._config
        ids, weights = self._ops.route(self._router(x), self._router_bias, config.top_k, config.routed_scale)
        output = self._experts(x, ids, weights)
        for name, value in (("ffn_in", x), ("experts", ids), ("route_w", weights), ("ffn_out", output)):
            observe(f"{self._label}.{name}", value)
        return output


class V41Model:
    """Turns taps into context rows, and a context and an anchor into drafts.

    The ring is [stages, slots, window, head size]. It is an argument: the model holds no state.
    """

    def __init__(self, config: V41Config, parts: Parts, kv_format: KvFormat) -> None:
        self._config, self._ops, self._dtype = config, parts.ops, parts.dtype
        pairs = config.rotary_channels // 2
        frequencies = config.rope_theta ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        self.record = KvRecord(frequencies.to(parts.device, torch.float32), kv_format)

        self.head = parts.linear("head")  # first: repacking briefly holds it twice, and it is the largest
        prefixes = [f"mtp.{index}" for index in range(config.stages)]
        self._main_projection = parts.linear("mtp.0.main_proj", wide_sums=True)
        self._main_norm = Norm(parts.tensor("mtp.0.main_norm.weight"), config.norm_eps)
        self.context_kv = parts.linear(*(f"{prefix}.attn.wkv" for prefix in prefixes))
        gains = torch.stack([parts.tensor(f"{prefix}.attn.kv_norm.weight") for prefix in prefixes])
        self.context_norm = Norm(gains, config.norm_eps)

        self._embedding = parts.embedding()
        self._stages = [_Stage(index, config, parts, self.record) for index in range(config.stages)]
        self._final_norm = Norm(parts.tensor(f"{prefixes[-1]}.norm.weight"), config.norm_eps)
        self._markov_head = parts.markov_head(prefixes[-1])
        self._markov_bias = parts.markov_bias(prefixes[-1])
        self._target_ids = parts.target_ids()

    def main_x(self, taps: Tensor) -> Tensor:
        projected = self._main_projection(self._ops.prescale_taps(taps))
        return self._ops.rms_norm(projected, self._main_norm, self._dtype)

    def insert(self, ring: Tensor, slots: Tensor, positions: Tensor, taps: Tensor) -> None:
        kv = self.context_kv(self.main_x(taps))
        self._ops.store_context(kv, self.context_norm, self.record, ring, slots, positions)

    def run_block(
        self,
        ring: Tensor,
        context: Context,
        anchors: Tensor,
        last_position: Tensor,
        depth: int,
        n_out: int,
        observe: Observer = _ignore,
    ) -> tuple[Tensor, Tensor]:
        """The final states of each block's first n_out rows, before and after the last norm."""
        config, ops = self._config, self._ops
        streams, output, positions = ops.open_block(
            anchors,
            context.lasts,
            last_position,
            self._embedding,
            config.noise_token,
            depth,
            config.stream_copies,
            self._dtype,
        )
        for stage, stage_ring in zip(self._stages, ring, strict=True):
            streams, x = ops.enter_sublayer(streams, output, *stage.attention_entry)
            output = stage.attention(x, stage_ring, context, positions, observe)
            streams, x = ops.enter_sublayer(streams, output, *stage.experts_entry)
            output = stage.experts(x, observe)
        return ops.close_block(streams, output, self._final_norm, depth, n_out)

    def draft(
        self,
        ring: Tensor,
        context: Context,
        anchors: Tensor,
        last_position: Tensor,
        depth: int,
        out: Drafts,
        observe: Observer | None = None,
    ) -> None:
        n_out, observe = out.ids.shape[1], observe or _ignore
        hidden, normed = self.run_block(ring, context, anchors, last_position, depth, n_out, observe)
        base = self.head(normed)
        observe("head_hidden", hidden)
        observe("base_logits", base)
        self._markov_head(base, hidden, anchors, out)

    def sample(
        self,
        ring: Tensor,
        context: Context,
        anchors: Tensor,
        last_position: Tensor,
        depth: int,
        out: Drafts,
        controls: SamplingControls,
        candidates: tuple[Tensor, Tensor],
    ) -> None:
        """Like `draft`, but each draft is drawn. `candidates` gets what from: ids and probabilities."""
        hidden, normed = self.run_block(ring, context, anchors, last_position, depth, out.ids.shape[1])
        base = self.head(normed)
        blocks = base.unflatten(0, out.ids.shape)
        tokens, draws = [anchors], list[Draw]()
        for row in range(blocks.shape[1]):
            bias = self._markov_bias(tokens[-1])
            draws.append(
                self._ops.sample_draft(
                    blocks, bias, row, controls, context.lasts, self._target_ids, self._dtype
                )
            )
            tokens.append(draws[-1].picks)
        # With every row's predecessor known, one greedy position over all rows gives confidences and margins.
        rows = Drafts(*(field.view(-1, 1) for field in out))
        self._markov_head(base, hidden, torch.stack(tokens[:-1], 1).flatten(), rows)
        for field, per_row in zip((out.ids, *candidates), zip(*draws, strict=True), strict=True):
            torch.stack(per_row, 1, out=field)

    def biased_logits(self, base: Tensor, tokens_before: Tensor) -> Tensor:
        """The logits that the Markov head picked from. A step never writes them out."""
        return (base.to(self._dtype) + self._markov_bias(tokens_before).to(self._dtype)).float()
