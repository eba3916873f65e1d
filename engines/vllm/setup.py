"""The user's options, and what the first handshake settles for the life of the engine."""

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from math import inf
from typing import Any, Self

from ...client import Client, ServerInfo
from ...protocol.endpoints import DEFAULT_ENDPOINT
from ..fit import TargetShape, served_drafts
from ..log.file import AcceptanceLog

logger = logging.getLogger("dspark.engines")

_LIVE_SECONDS, _SHADOW_SECONDS = 0.05, 1.0  # no step waits for a shadow's call


@dataclass(frozen=True, kw_only=True)
class Options:
    """`speculator_options` in vLLM's speculative config. Times are in seconds."""

    endpoint: str | Sequence[str] = DEFAULT_ENDPOINT
    timeout: float | None = None
    startup_timeout: float = 120.0
    server_key: str | None = None
    client_key: str | None = None
    resend_bytes: int | None = None
    shadow: str | None = None  # a log's path, like the next
    log: str | None = None
    log_token_ids: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given or () if name not in names]:
            raise ValueError(f"speculator_options has no {unknown[0]!r}; its keys are {', '.join(names)}")
        return cls(**{name: value for name, value in (given or {}).items() if value is not None})

    def __post_init__(self) -> None:
        endpoints = self.endpoint if isinstance(self.endpoint, list | tuple) else [self.endpoint]
        if not all(isinstance(endpoint, str) for endpoint in endpoints):
            self._refuse("endpoint", "a string or a list of strings")
        for name in ("timeout", "startup_timeout"):
            value = getattr(self, name)
            if value is not None and (type(value) not in (int, float) or not 0 < value < inf):
                self._refuse(name, "a positive number of seconds")
        for name in ("server_key", "client_key"):
            if not isinstance(getattr(self, name), str | None):
                self._refuse(name, "a key file's path, as a string")
        for name in ("shadow", "log"):
            if not isinstance(value := getattr(self, name), str | None) or value == "":
                self._refuse(name, "the path of the log to write, as a string")
        if self.resend_bytes is not None and (type(self.resend_bytes) is not int or self.resend_bytes < 0):
            self._refuse("resend_bytes", "a whole number of bytes")
        if type(self.log_token_ids) is not bool:
            self._refuse("log_token_ids", "true or false")
        if self.shadow and self.log:
            raise ValueError("speculator_options takes shadow or log, not both: a run is shadowed or live")
        if self.log_token_ids and not (self.shadow or self.log):
            raise ValueError("log_token_ids in speculator_options needs shadow or log")

    def connect(self) -> Client:
        timeout = self.timeout or (_SHADOW_SECONDS if self.shadow else _LIVE_SECONDS)
        memory = {} if self.resend_bytes is None else {"resend_bytes": self.resend_bytes}
        return Client(
            self.endpoint, timeout, server_key=self.server_key, client_key=self.client_key, **memory
        )

    def open_log(self) -> AcceptanceLog | None:
        path = self.shadow or self.log
        return AcceptanceLog(path, token_ids=self.log_token_ids) if path else None

    def _refuse(self, name: str, wanted: str) -> None:
        raise ValueError(f"{name} in speculator_options must be {wanted}, not {getattr(self, name)!r}")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What vLLM compiles into its graphs and buffers, so that no later handshake can change it."""

    target: TargetShape
    layers: tuple[int, ...]  # vLLM's auxiliary state n is the one entering layer n, as a tap is
    num_drafts: int
    name: str | None = None  # the target's
    max_model_len: int = sys.maxsize

    def check(self, info: ServerInfo) -> None:
        """Raises ValueError unless this drafter can serve the engine."""
        self.target.check(info)
        if not set(info.tap_layers) <= set(self.layers):
            raise ValueError(
                f"the drafter taps layers {list(info.tap_layers)}, "
                f"and vLLM was started for one that taps {list(self.layers)}"
            )
        if self.num_drafts > served_drafts(info):
            raise ValueError(
                f"num_speculative_tokens is {self.num_drafts}, and the sidecar drafts {served_drafts(info)}"
            )

    def order(self, info: ServerInfo) -> list[int]:
        """Where each of the drafter's layers is among vLLM's states."""
        return [self.layers.index(layer) for layer in info.tap_layers]

    def check_taps(self, taps: Sequence[Any] | None) -> None:
        """vLLM's models pass over a layer that they cannot tap, without an error."""
        shapes = [tuple(tap.shape[1:]) for tap in taps or ()]
        if shapes != [(self.target.hidden_size,)] * len(self.layers):
            raise ValueError(
                f"the drafter needs a state of {self.target.hidden_size} values from each of the layers "
                f"{list(self.layers)}, and this model gives states of shapes {shapes}"
            )


def negotiate(options: Options, target: TargetShape, num_drafts: int | None) -> Plan:
    """Waits for the sidecar and refuses one that doesn't fit. Its client is closed before vLLM forks."""
    with options.connect() as client:
        logger.info("waiting up to %g s for the sidecar at %s", options.startup_timeout, options.endpoint)
        try:
            info = client.wait_ready(options.startup_timeout)
        except TimeoutError as error:
            raise TimeoutError(
                f"{error}. vLLM cannot start until a sidecar has said which layers to tap; "
                "startup_timeout in speculator_options sets the wait"
            ) from None
    layers = tuple(sorted(set(info.tap_layers)))  # the order in which vLLM returns them
    plan = Plan(target=target, layers=layers, num_drafts=num_drafts or served_drafts(info))
    plan.check(info)
    return plan
