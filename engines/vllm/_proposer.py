"""Gives every tensor-parallel rank the same drafts, in the form that vLLM takes."""

import re
from collections.abc import Iterable

import torch
import torch.distributed as dist

from ._asking import Asker
from ._rows import Pass
from ._setup import Options, Plan

# vLLM embeds every draft, its own -1 for an empty place included. So a missing draft is a real token, which
# the target judges like any other.
PADDING = 0

# Besides dummy runs, vLLM warms up with made-up requests that take the real path, under names like these.
_WARM_UP = re.compile(r"_\w*warmup\w*_")


class Proposer:
    """`group` is the tensor-parallel ranks' gloo group, if there are several. Its first rank asks.

    The drafts arrive on the host, so they are shared there. That takes no NCCL communicator, whose buffers
    would come out of memory that vLLM has already given to its KV cache.
    """

    def __init__(
        self, options: Options, plan: Plan, device: torch.device, group: dist.ProcessGroup | None = None
    ) -> None:
        self._plan, self._device, self._group = plan, device, group
        asks = group is None or group.rank() == 0
        self.asker = Asker(options.connect(), plan, device) if asks else None

    def propose(self, target: Pass, *, count: int | None = None, dummy_run: bool = False) -> torch.Tensor:
        """[requests, plan.num_drafts] valid ids, on the device. vLLM reads the first `count` of each row."""
        shape = (target.batch.num_reqs, self._plan.num_drafts)
        if dummy_run or all(map(_WARM_UP.fullmatch, target.batch.req_ids)):
            self._plan.check_taps(target.taps)
            return torch.full(shape, PADDING, dtype=torch.int64, device=self._device)
        # A new tensor each time: torch reuses pinned memory only once its upload has ended.
        ids = torch.full(
            shape, PADDING, dtype=torch.int64, device="cpu", pin_memory=self._device.type == "cuda"
        )
        if self.asker:
            rows = ids.numpy()
            # The client has checked each id against the drafter's vocabulary, which is the target's.
            for row, draft in self.asker.ask(target, shape[1] if count is None else count).items():
                rows[row, : len(draft.ids)] = draft.ids
        if self._group is not None:
            dist.broadcast(ids, group=self._group, group_src=0)
        return ids.to(self._device, non_blocking=True)

    def finish(self, request_ids: Iterable[str]) -> None:
        if self.asker:
            self.asker.finish(request_ids)

    def close(self) -> None:
        if self.asker:
            self.asker.close()
            self.asker = None
