"""When running requests change replica: off one that is leaving, or to even out the load."""

from collections.abc import Callable, Collection
from math import inf

from .handovers import Handovers
from .jobs import Request
from .links.link import Link
from .links.pool import Pool
from .placement import find_heir, find_move

_BALANCE_EVERY_SECONDS = 0.05


class Moves:
    def __init__(self, pool: Pool, handovers: Handovers, rename: Callable[[Request], str]) -> None:
        self._pool, self._handovers, self._rename = pool, handovers, rename
        self._balance_at = -inf

    def look_soon(self) -> None:
        self._balance_at = -inf

    def evacuate(self, requests: Collection[Request], now: float, timeout: float) -> None:
        pool = self._pool
        sources = {
            link for link in pool.awake if link.requests and link.session and pool.is_retiring(link, now)
        }
        if not sources:
            return
        # A name may be about to give a successor, which a fixed list cannot.
        has_hope = pool.has_names or any(link.is_working(now) and not link.is_draining for link in pool.links)
        for link in sources:
            link.stays = link.is_draining and not has_hope
        for request in requests:
            must_go = request.link in sources and request not in self._handovers.by_request
            if must_go and (heir := find_heir(pool.links, request, now, timeout)):
                self._begin(request, heir)

    def balance(self, requests: Collection[Request], now: float, timeout: float) -> None:
        """One request at a time."""
        links = self._pool.links
        if now < self._balance_at or self._handovers.by_request:
            return
        if move := find_move(links, requests, now, timeout):
            self._begin(*move)
        # A search visits every replica, so fruitless ones are rarer in a pool that is mostly idle.
        rarity = 1 if move else max(1, len(links) / max(2, len(self._pool.awake)))
        self._balance_at = now + _BALANCE_EVERY_SECONDS * rarity

    def _begin(self, request: Request, target: Link) -> None:
        self._pool.awake[target] = None
        self._handovers.begin(request, target, self._rename(request))
