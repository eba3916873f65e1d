"""Which drafters a client may use. The first handshake settles the taps; the weights may change under it."""

import logging
from typing import Any

from ..protocol.endpoints import Endpoint
from ..protocol.info import PREFIX_CACHE, ServerInfo

log = logging.getLogger("dspark.client")

_MUST_MATCH = ("hidden_size", "vocab_size", "tap_layers", "target_layers", "target")  # where both say
_MAY_CHANGE = ("identity", "fingerprint", "block_size", "first_draft_row", "window", "max_model_len")
_SHORTEST_PREFIX = 8


class Drafters:
    """`info` is the latest handshake. The other figures are the largest of any replica's."""

    def __init__(self, identity: str | None) -> None:
        if identity is not None and (not isinstance(identity, str) or not identity.strip()):
            raise ValueError(
                f"identity must be a drafter's hash, as `dspark stats` shows it, not {identity!r}"
            )
        self.info: ServerInfo | None = None
        self.window = self.max_model_len = 0
        self.has_cache = False
        self.most_drafts = 0  # of any so far, so that an upgrade never makes a caller's n_out a mistake
        self.least_first_draft_row = 1  # likewise
        self._pin = identity and identity.strip().lower()
        self._settled: dict[str, Any] = {}
        self._by_endpoint: dict[Endpoint, ServerInfo] = {}

    def admit(self, endpoint: Endpoint, info: ServerInfo) -> None:
        """Raises ValueError for a drafter that must not be used."""
        if self._pin and not any(_matches(self._pin, each) for each in (info.identity, info.fingerprint)):
            raise ValueError(f"it runs another drafter, {info.identity[:12]!r}, and not {self._pin[:12]!r}")
        facts = {name: value for name in _MUST_MATCH if (value := getattr(info, name)) is not None}
        for name, found in facts.items():
            if str(found).lower() != str(expected := self._settled.get(name, found)).lower():
                raise ValueError(f"it runs another drafter, whose {name} is {found!r} and not {expected!r}")
        if (before := self._by_endpoint.get(endpoint, self.info)) and (changes := _changes(before, info)):
            log.warning("using another drafter at %s: %s", endpoint, changes)
        self._settled |= facts
        self.info = self._by_endpoint[endpoint] = info
        self._take_largest()
        self.most_drafts = max(self.most_drafts, info.block_size - info.first_draft_row)
        self.least_first_draft_row = min(self.least_first_draft_row, info.first_draft_row)

    def forget(self, endpoint: Endpoint) -> None:
        if self._by_endpoint.pop(endpoint, None) and self._by_endpoint:
            self._take_largest()

    def _take_largest(self) -> None:
        self.window = max(each.window for each in self._by_endpoint.values())
        self.max_model_len = max(each.max_model_len for each in self._by_endpoint.values())
        self.has_cache = any(PREFIX_CACHE in each.features for each in self._by_endpoint.values())


def _matches(pin: str, digest: str | None) -> bool:
    return digest is not None and (digest == pin or (len(pin) >= _SHORTEST_PREFIX and digest.startswith(pin)))


def _changes(before: ServerInfo, after: ServerInfo) -> str:
    pairs = ((name, getattr(before, name), getattr(after, name)) for name in _MAY_CHANGE)
    return ", ".join(
        f"{name} {_brief(new)} in place of {_brief(old)}"
        for name, old, new in pairs
        if old != new and None not in (old, new)
    )


def _brief(value: str | int) -> str:
    return repr(value[:12] if isinstance(value, str) else value)
