"""Says which requests may share the sidecar's cached rows: those that share vLLM's own cached blocks."""

import secrets
from copy import copy
from typing import Any


def with_shared_hit(request: Any, block_size: int) -> Any:
    """A hit that ends within the first block is copied into a new one, whose id says nothing of its owner."""
    if 0 < request.num_computed_tokens < block_size:
        request = copy(request)
        request.num_computed_tokens = 0
    return request


class Scopes:
    """A worker never sees a request's cache salt, nor an eviction or new weights. It does see block ids.

    So whoever computes a first block starts a scope, and whoever hits that block joins it. Ids are reused,
    but a block is then computed, and given a scope, anew.
    """

    def __init__(self) -> None:
        self._by_block: dict[tuple[int, int], str] = {}  # by KV cache group and block id

    def of(self, request: Any) -> str:
        """Takes vLLM's NewRequestData. Block 0 stands for one that a sliding layer has dropped."""
        firsts = [(group, ids[0]) for group, ids in enumerate(request.block_ids) if ids and ids[0]]
        known = (self._by_block[first] for first in firsts if first in self._by_block)
        origin = (request.num_computed_tokens and next(known, "")) or secrets.token_hex(16)
        self._by_block.update(dict.fromkeys(firsts, origin))
        adapter = request.lora_request
        return f"{origin} {adapter.lora_int_id} {adapter.lora_name}" if adapter else origin
