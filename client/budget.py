"""Keeps the client's copies of windows under its cap, by cutting the longest down to one size."""

from collections.abc import Collection

from .jobs import Request

_JOB_BYTES = 1024  # an allowance for the objects around an early step's rows


def trim_histories(requests: Collection[Request], budget: int, has_server: bool) -> int:
    """Returns the bytes that are left. Rows that a working server has yet to get are spared."""
    if sum(request.history.kept_bytes for request in requests) > budget:
        room = budget * 7 // 8  # leaves some free, or every step would come here
        for index, request in enumerate(sorted(requests, key=lambda request: request.history.kept_bytes)):
            share, is_served = room // (len(requests) - index), has_server and not request.lacks_slot
            request.history.shed(share, spare_unconfirmed=is_served or bool(request.jobs))
            room -= min(share, request.history.kept_bytes)
    return sum(request.history.kept_bytes for request in requests)


def trim_early_steps(requests: Collection[Request], budget: int) -> int:
    """The same before the first handshake, when nothing is a history yet, and no server is known to work."""
    sizes = {request: _early_bytes(request) for request in requests}
    if sum(sizes.values()) > budget:
        room = budget * 7 // 8
        for index, request in enumerate(sorted(sizes, key=sizes.__getitem__)):
            share = room // (len(sizes) - index)
            if sizes[request] > share:
                _drop_early_rows(request, sizes[request] - share)
                sizes[request] = _early_bytes(request)
            room -= min(share, sizes[request])
    return sum(sizes.values())


def early_weight(rows_bytes: int) -> int:
    return rows_bytes + _JOB_BYTES


def _early_bytes(request: Request) -> int:
    return sum(early_weight(job.nbytes) for job in (*request.early, *request.jobs))


def _drop_early_rows(request: Request, excess: int) -> None:
    """The oldest go first. The newest step stays, if only for its position."""
    early = request.early
    while len(early) + len(request.jobs) > 1 and early and early_weight(early[0].nbytes) <= excess:
        excess -= early_weight(early.popleft().nbytes)
    for job in (*early, *request.jobs):
        if excess <= 0:
            return
        excess -= job.drop_oldest(excess)
