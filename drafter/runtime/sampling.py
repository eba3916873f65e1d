from collections.abc import Sequence

from ...protocol.arguments import DraftSampling
from .buffers import Request

_GREEDY_BELOW = 1e-6  # a colder temperature could round to zero in fp32


def with_sampling(requests: Sequence[Request], sampling: Sequence[DraftSampling | None]) -> list[Request]:
    entries = sampling if isinstance(sampling, Sequence) else [False]
    if len(entries) != len(requests) or not all(isinstance(each, DraftSampling | None) for each in entries):
        raise ValueError(
            f"sampling must hold a DraftSampling or None for each of the {len(requests)} requests"
        )
    return [
        request._replace(seed=each.seed, top_k=each.top_k, temperature=each.temperature)
        if each and each.temperature >= _GREEDY_BELOW
        else request
        for request, each in zip(requests, entries, strict=True)
    ]
