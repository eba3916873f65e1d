"""A client's links: one for each fixed endpoint, and one for each address of a pool's name."""

import logging
from collections.abc import Sequence
from math import ceil, inf
from time import monotonic, sleep
from typing import Any

import zmq

from ...protocol.endpoints import Endpoint
from ...protocol.keys import ClientKeys
from .addresses import LOOKUP_POLL_SECONDS
from .link import Link, Owner
from .resolver import Resolver

log = logging.getLogger("dspark.client")

_READABLE = int(zmq.POLLIN)
_UNLISTED_SECONDS = 3.0  # before an address that left its name is let go: name servers disagree for a while
_UNCONFIRMED_SECONDS = 30.0  # of silence, after which a replica goes though its name gives no answer


class Pool:
    """A step attends only to the links that are `awake`: in use, or in some trouble."""

    def __init__(
        self, endpoints: Sequence[Endpoint], keys: Sequence[ClientKeys | None], owner: Owner
    ) -> None:
        self.endpoints = endpoints
        self.links: list[Link] = []  # replaced and never changed, since other threads read it
        self.awake: dict[Link, None] = {}
        self.is_closed = False
        self._owner, self._context = owner, zmq.Context()
        given = list(zip(endpoints, keys, strict=True))
        self._resolvers = {Resolver(endpoint): own for endpoint, own in given if endpoint.is_pool}
        self._answers = [resolver.addresses for resolver in self._resolvers]
        self._listed: set[Endpoint] = set()
        self._retry_at = inf
        try:
            for endpoint, own in given:
                if not endpoint.is_pool:
                    self._add(endpoint, own)
        except ValueError:
            self.close()
            raise
        for resolver in self._resolvers:
            resolver.start()

    @property
    def has_names(self) -> bool:
        return bool(self._resolvers)

    @property
    def is_looking(self) -> bool:
        """Whether a name's first answer has yet to be taken."""
        return self._has_news() or not all(resolver.has_looked for resolver in self._resolvers)

    def follow_names(self, now: float) -> bool:
        """Takes new answers. Returns whether there were any."""
        if not self._has_news() and now < self._retry_at:
            return False
        self._answers, self._retry_at = [resolver.addresses for resolver in self._resolvers], inf
        answers = zip(self._answers, self._resolvers.values(), strict=True)
        listed = {address: keys for addresses, keys in answers for address in addresses}
        for link in self.links:
            if link.endpoint in listed or link.endpoint in self.endpoints:
                link.unlisted_at = inf
            elif link.unlisted_at == inf:
                link.unlisted_at, self.awake[link] = now, None
        self._listed = listed.keys() - self.endpoints
        try:
            for address in sorted(listed.keys() - {link.endpoint for link in self.links}):
                self._add(address, listed[address])
                log.info("%s joins the pool", address)
        except (zmq.ZMQError, ValueError) as error:  # out of descriptors
            log.warning("cannot connect to every replica: %s", error)
            self._retry_at = now + _UNCONFIRMED_SECONDS
        return True

    def is_retiring(self, link: Link, now: float) -> bool:
        """Whether its requests should go elsewhere, though it may still answer."""
        return link.is_draining or now >= link.unlisted_at + _UNLISTED_SECONDS

    def spent_links(self, now: float) -> list[Link]:
        return [link for link in self.awake if self._is_spent(link, now)] if self._resolvers else []

    def drop(self, link: Link) -> None:
        log.info("%s has left the pool", link.endpoint)
        link.close()
        link.unlisted_at = -inf  # for whatever still refers to it
        del self.awake[link]
        self.links = [other for other in self.links if other is not link]
        for resolver in self._resolvers:
            if link.endpoint in resolver.addresses:  # so that the same answer, when it returns, is news
                resolver.addresses -= {link.endpoint}

    def let_idle_links_sleep(self) -> None:
        for link in [link for link in self.awake if link.is_idle]:
            del self.awake[link]

    def wait(self, until: float) -> None:
        """Sleeps until a reply arrives, a breaker is due, or it is `until`."""
        now = monotonic()
        links: dict[Any, Link] = {}  # by what they read from
        for link in self.awake:
            until = min(until, link.wake_at(now))
            links[link.socket] = link
            if link.pipe is not None:
                links[link.pipe] = link
        seconds = min(until - now, 60)
        if not links:  # zmq_poll would return at once
            sleep(max(0.0, min(seconds, LOOKUP_POLL_SECONDS)))
            return
        ready = zmq.zmq_poll(
            [(each, _READABLE) for each in links], ceil(1000 * seconds) if seconds > 0 else 0
        )
        now = monotonic()
        for source, _ in ready:
            links[source].receive(now, is_fresh=True)

    def close(self) -> None:
        for resolver in self._resolvers:
            resolver.close()
        for link in self.links:
            link.close()
        self._context.term()
        self.links, self.awake, self._resolvers, self._answers, self.is_closed = [], {}, {}, [], True

    def _has_news(self) -> bool:
        pairs = zip(self._resolvers, self._answers, strict=True)
        return any(resolver.addresses is not taken for resolver, taken in pairs)

    def _add(self, endpoint: Endpoint, keys: ClientKeys | None) -> None:
        link = Link(self._context, endpoint, keys, self._owner)
        self.links, self.awake[link] = [*self.links, link], None

    def _is_spent(self, link: Link, now: float) -> bool:
        if link.unlisted_at == inf:
            is_silent = link.breaker.is_open and now >= link.breaker.opened_at + _UNCONFIRMED_SECONDS
            if not is_silent or link.endpoint not in self._listed:
                return False
            return all(each.is_failing for each in self._resolvers if link.endpoint in each.addresses)
        if now < link.unlisted_at + _UNLISTED_SECONDS:
            return False
        if not link.is_working(now):
            return True
        if link.requests or link.in_flight:
            return False
        return any(other.takes_requests(now) and other.unlisted_at == inf for other in self.links)
