"""Gives a trace the asking rank's passes, live or in shadow mode."""

from collections.abc import Sequence
from typing import Any

from ...client import ServerInfo
from ..trace.writer import Trace
from .endings import Endings
from .rows import Kept
from .scopes import Scopes
from .setup import Plan


class Recording:
    def __init__(self, trace: Trace, plan: Plan) -> None:
        trace.start("vllm", plan.name)
        self._trace, self._endings, self._scopes = trace, Endings(plan.max_model_len), Scopes()

    def add(self, request: Any) -> None:
        self._endings.add(request)
        media = [(item.mm_position.offset, item.identifier) for item in request.mm_features]
        scope = f"{self._scopes.of(request)} {media}"
        has_ids = request.prompt_embeds is None
        self._trace.begin(request.req_id, request.prefill_token_ids, scope=scope if has_ids else "")

    def record(self, kept: Kept, added: Sequence[int], info: ServerInfo) -> None:
        """vLLM may accept drafts past the text's end, and those are left out."""
        tokens, reason = self._endings.cut(kept.request_id, kept.stop + 1 - len(added), added)
        rows = len(kept.taps) - len(added) + len(tokens)
        self._trace.add(kept.request_id, info, kept.position, kept.taps[:rows], tokens)
        if reason:
            self._trace.finish(kept.request_id)

    def finish(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            self._trace.finish(request_id)
        self._endings.forget(request_ids)
