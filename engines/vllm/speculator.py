"""The class that vLLM's model runner calls, on each rank of the last pipeline stage."""

import logging
import sys
from dataclasses import replace
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from ...client import ServerInfo
from ...protocol.text import printable
from .config import read_plan, share_log
from .proposer import Proposer
from .rows import Pass
from .scopes import with_shared_hit
from .setup import Options

logger = logging.getLogger("dspark.engines")


class SidecarSpeculator(BaseSpeculator):
    """Without `draft_logits`, vLLM treats drafts as greedy, which is exact at any temperature."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        share_log()
        if vllm_config.cache_config.kv_sharing_fast_prefill:
            raise ValueError(
                "--kv-sharing-fast-prefill skips late layers for a prompt, whose taps the sidecar needs"
            )
        spec, ranks = vllm_config.speculative_config, get_tp_group()
        group = ranks.cpu_group if ranks.world_size > 1 else None
        options, plan = Options.parse(spec.speculator_options), read_plan(spec)
        if not vllm_config.cache_config.swa_bounded_replay:
            plan = replace(plan, true_rows=sys.maxsize)
        # A target that skips early taps recomputes a window after each hit, and so needs no cached rows.
        has_hits = vllm_config.cache_config.enable_prefix_caching and plan.true_rows == sys.maxsize
        is_wanted = options.shares_prefixes(vllm_config.kv_transfer_config is not None)
        plan = replace(plan, shares_prefixes=has_hits and is_wanted)
        self._cache_config = vllm_config.cache_config  # its block size is settled later
        # The runner reads these two.
        self.enable_adaptive_verification = spec.enable_adaptive_verification
        shape = (vllm_config.scheduler_config.max_num_seqs, plan.num_drafts)
        self.draft_token_confidence_probs = torch.zeros(shape, dtype=torch.float32, device=device)
        confidences = self.draft_token_confidence_probs if self.enable_adaptive_verification else None
        if plan.temperature_scale:
            self.draft_logits = DraftLogitsCache(
                *shape, plan.target.vocab_size, dtype=torch.float32, fill=0.0, device=device
            )
        self.proposer = Proposer(
            options,
            plan,
            device,
            group,
            confidences,
            logits=self.draft_logits.values if plan.temperature_scale else None,
            data_rank=vllm_config.parallel_config.data_parallel_index,
        )
        if self.proposer.asker and options.shadow:
            rows = "no drafts" if spec.uses_dynamic_speculative_decoding() else "one row of padding a request"
            logger.info("shadow mode: vLLM verifies %s, and the scores go to %s", rows, options.shadow)
        if self.proposer.asker and self.proposer.asker.info:
            _introduce(self.proposer.asker.info, vllm_config)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """The runner calls `propose` outside the target's graphs, and it has none of its own."""

    def capture(self) -> None:
        """There is nothing to capture."""

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        next_prefill_tokens: torch.Tensor,
        temperature: torch.Tensor,
        *_: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **__: Any,
    ) -> torch.Tensor:
        target = Pass(
            batch=input_batch,
            taps=aux_hidden_states or (),
            num_sampled=num_sampled,
            num_rejected=num_rejected,
            last_sampled=last_sampled,
            temperatures=temperature,
        )
        with gpu_sync_allowed():
            return self.proposer.propose(target, count=num_speculative_tokens, dummy_run=dummy_run)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self.proposer.add(with_shared_hit(new_req_data, self._cache_config.block_size))

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        with gpu_sync_allowed():
            self.proposer.finish(finished_req_ids)

    def shutdown(self) -> None:
        self.proposer.close()
        super().shutdown()


def _introduce(info: ServerInfo, vllm_config: Any) -> None:
    logger.info(
        "sidecar ready: %s drafter %.12s on %s, tapping layers %s, with %d slots for vLLM's %d sequences",
        printable(info.family),
        printable(info.identity),
        printable(info.device),
        list(info.tap_layers),
        info.slots,
        vllm_config.scheduler_config.max_num_seqs,
    )
    if info.max_model_len < vllm_config.model_config.max_model_len:
        logger.warning("requests get no drafts past the sidecar's --max-model-len of %d", info.max_model_len)
