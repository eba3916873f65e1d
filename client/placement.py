"""Which replica a request goes to. A step waits for the slowest one, so speed comes before even shares."""

from collections.abc import Collection, Sequence

from .jobs import Job, Request
from .links.link import Link

_SLOW_FACTOR = 2.0
_SLOW_MARGIN = 0.1  # of the deadline; smaller differences are noise
_CHEAP_MOVE_BYTES = 16 << 20  # a longer window would cost its request more rounds than evening out gains


def choose_link(links: Sequence[Link], now: float, timeout: float, holders: Collection[Link] = ()) -> Link:
    """Of links that have a session. `holders` have the request's prefix, but partial drafts beat none."""
    if len(links) == 1:
        return links[0]
    slow = _slow_links(links, now, timeout)
    return min(
        links,
        key=lambda link: (
            _share(link, 1) > 1,
            link.is_leaving,
            link in slow,
            now < link.pace.loaded_until,
            link not in holders,
            _share(link, 0),
        ),
    )


def can_take(link: Link, job: Job) -> bool:
    fits = (
        link.session is None
        or link.info is None
        or job.stop + (job.anchor is not None) <= link.info.max_model_len
    )
    return fits and link not in job.full_links


def find_heir(links: Sequence[Link], request: Request, now: float, timeout: float) -> Link | None:
    """For a request whose replica is leaving. One that would lose rows stays for as long as is safe."""
    source, history = request.link, request.history
    assert source
    if not history.is_whole and now < source.last_call_at:
        return None
    heirs = [
        link
        for link in links
        if link.takes_requests(now) and (source.is_draining or not link.is_leaving) and _has_room(link, now)
        if link.info and history.held.stop < link.info.max_model_len
    ]
    return choose_link(heirs, now, timeout) if heirs else None


def find_move(
    links: Sequence[Link], requests: Collection[Request], now: float, timeout: float
) -> tuple[Request, Link] | None:
    """A request that would be better off elsewhere, and loses no row by moving."""
    links = [link for link in links if link.takes_requests(now) and not link.is_leaving]
    roomy = [link for link in links if _has_room(link, now)]
    if len(links) < 2 or not roomy:
        return None
    target, slow = choose_link(roomy, now, timeout), _slow_links(links, now, timeout)
    there = target.pace.latency(now)
    if target in slow or target.has_piece_in_flight():
        return None
    for source in sorted(links, key=lambda link: (link in slow, _share(link, 0)), reverse=True):
        here = source.pace.latency(now)
        if source in slow and here and there is not None:
            # At worst, the target's time grows in proportion to its requests.
            is_better, most_bytes = there * (1 + 1 / max(target.requests, 1)) < 0.75 * here, None
        else:
            is_quick = here is None or there is None or there < here + _SLOW_MARGIN * timeout
            is_better, most_bytes = is_quick and _share(target, 1) <= _share(source, -1), _CHEAP_MOVE_BYTES
        if is_better and source is not target:
            movable = (each for each in requests if each.link is source and _can_move(each, target))
            request = min(movable, key=lambda each: each.history.kept_bytes, default=None)
            if request and (most_bytes is None or request.history.kept_bytes <= most_bytes):
                return request, target
    return None


def _slow_links(links: Sequence[Link], now: float, timeout: float) -> set[Link]:
    latencies = {link: latency for link in links if (latency := link.pace.latency(now)) is not None}
    quickest = min(latencies.values(), default=0.0)
    limit = max(_SLOW_FACTOR * quickest, quickest + _SLOW_MARGIN * timeout)
    return {link for link, latency in latencies.items() if latency > limit}


def _share(link: Link, more: int) -> float:
    """Of its slots, that this client would use with `more` requests."""
    assert link.info
    return (link.requests + more) / link.info.slots


def _has_room(link: Link, now: float) -> bool:
    return _share(link, 1) <= 1 and now >= link.pace.full_until


def _can_move(request: Request, target: Link) -> bool:
    assert target.info
    history = request.history
    fills_window = not history.held.start or len(history.held) >= target.info.window
    has_length = history.held.stop < target.info.max_model_len
    return not request.jobs and request.sent is None and history.is_whole and fills_window and has_length
