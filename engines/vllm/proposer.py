"""Gives every tensor-parallel rank the same drafts, in the form that vLLM takes."""

import logging
import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ..connection import Outages
from ..metrics import serve_metrics
from ..shadow.scoring import Shadow
from .asking import Asker
from .journal import Journal
from .recording import Recording
from .rows import PADDING, Pass
from .sampling import PLANES, pack_candidates, write_logits
from .setup import Options, Plan
from .shadowing import Shadower

logger = logging.getLogger("dspark.engines")

# Besides dummy runs, vLLM warms up with made-up requests that take the real path, under names like these.
_WARM_UP = re.compile(r"_\w*warmup\w*_")


class Proposer:
    """`group` is the tensor-parallel ranks' gloo group, if there are several. Its first rank asks.

    The drafts arrive on the host, so they are shared there. That takes no NCCL communicator, whose buffers
    would come out of memory that vLLM has already given to its KV cache.
    """

    def __init__(
        self,
        options: Options,
        plan: Plan,
        device: torch.device,
        group: dist.ProcessGroup | None = None,
        confidences: torch.Tensor | None = None,
        *,
        logits: torch.Tensor | None = None,
        data_rank: int = 0,
    ) -> None:
        """Each proposal's confidences go to the leading rows of `confidences`, 0 where a draft is padding.

        What its drafts were drawn from goes to the requests' slots of `logits`.
        """
        self._plan, self._device, self._confidences, self._logits = plan, device, confidences, logits
        self._group = None if options.shadow else group  # a shadow has nothing to share
        self._resources, self._outages = ExitStack(), Outages()
        self.asker: Asker | Shadower | None = None
        if group is None or group.rank() == 0:
            with ExitStack() as stack:
                self.asker = self._start_asker(options, data_rank, stack)
                self._resources = stack.pop_all()

    def add(self, request: Any) -> None:
        """Takes vLLM's NewRequestData, for a new request or a resumed one."""
        if self.asker and not _WARM_UP.fullmatch(request.req_id):
            with self._outages.harmless("the plugin"):
                self.asker.add(request)

    def propose(self, target: Pass, *, count: int | None = None, dummy_run: bool = False) -> torch.Tensor:
        """[requests, plan.num_drafts] valid ids, on the device. vLLM reads the first `count` of each row."""
        shape = (target.batch.num_reqs, self._plan.num_drafts)
        if dummy_run or all(map(_WARM_UP.fullmatch, target.batch.req_ids)):
            self._plan.check_taps(target.taps)
            return torch.full(shape, PADDING, dtype=torch.int64, device=self._device)
        # Ids, the bits of float32 confidences and any candidates, for one broadcast and one upload. It is a
        # new tensor each time: torch reuses pinned memory only once its upload has ended.
        planes = 2 if self._logits is None else 2 + PLANES
        packed = torch.zeros(
            (planes, *shape), dtype=torch.int32, device="cpu", pin_memory=self._device.type == "cuda"
        )
        ids, confidences = packed[0].fill_(PADDING).numpy(), packed[1].view(torch.float32).numpy()
        if self.asker:
            drafts = self.asker.ask(target, shape[1] if count is None else count)
            # The client has checked each id against the drafter's vocabulary, which the target's holds.
            for row, draft in drafts.items():
                ids[row, : len(draft.ids)], confidences[row, : len(draft.ids)] = draft.ids, draft.confidences
            if self._logits is not None:
                pack_candidates(packed[2:].numpy(), ids, drafts)
        if self._group is not None:
            dist.broadcast(packed, group=self._group, group_src=0)
        packed = packed.to(self._device, non_blocking=True)
        if self._confidences is not None:
            self._confidences[: shape[0]] = packed[1].view(torch.float32)
        if self._logits is not None and target.temperatures is not None:
            write_logits(self._logits, packed[2:], target.batch.idx_mapping, target.temperatures)
        return packed[0].long()

    def finish(self, request_ids: Iterable[str]) -> None:
        if self.asker:
            with self._outages.harmless("the plugin"):
                self.asker.finish(request_ids)

    def close(self) -> None:
        self._resources.close()
        self.asker = None

    def _start_asker(self, options: Options, data_rank: int, stack: ExitStack) -> Asker | Shadower:
        plan, client, log = self._plan, stack.enter_context(options.connect()), options.open_log()
        asker: Asker | Shadower
        if log:
            stack.enter_context(log)
        recording = None
        if trace := options.open_trace(data_rank):
            recording, plan = Recording(stack.enter_context(trace), plan), replace(plan, is_recorded=True)
        if log and options.shadow:
            asker = Shadower(Shadow(client, log), plan, self._device, recording)
        else:
            journal = Journal(log, plan) if log else None
            asker = Asker(client, plan, self._device, journal, options.lookup, recording)
        stack.callback(asker.close)
        if address := options.metrics_address(data_rank):
            server = serve_metrics(address, asker.tally, client)
            stack.callback(server.close)
            logger.info("the sidecar plugin's metrics are at %s/metrics", server.url)
        return asker
