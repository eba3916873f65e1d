"""The user's options, and what start-up settles for the life of the engine."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Self

from msgspec import Meta

from ...client import Client, ServerInfo
from ...protocol.endpoints import DEFAULT_ENDPOINT
from ...protocol.info import PREFIX_CACHE
from ...protocol.scrapes import parse_address
from ..fields import convert_fields
from ..fit import TargetShape, served_drafts
from ..log.file import AcceptanceLog
from ..trace.writer import DEFAULT_MIB, Trace

_LIVE_SECONDS, _SHADOW_SECONDS = 0.05, 1.0  # no step waits for a shadow's call

_Wait = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_KeyFile = Annotated[str | None, "a key file's path, as a string"]
_Text = Annotated[str, Meta(min_length=1)]
_LogFile = Annotated[_Text | None, "the path of the log to write, as a string"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """`speculator_options` in vLLM's speculative config. Times are in seconds."""

    endpoint: Annotated[str | list[str], "a string or a list of strings"] = DEFAULT_ENDPOINT
    timeout: Annotated[_Wait | None, "a positive number of seconds"] = None
    startup_timeout: Annotated[_Wait | None, "a positive number of seconds"] = None
    drafter: Annotated[_Text | None, "a JSON file's path, as a string"] = None
    metrics: Annotated[Annotated[int, Meta(ge=0)] | _Text | None, "a port, or HOST:PORT"] = None
    server_key: _KeyFile = None
    client_key: _KeyFile = None
    resend_bytes: Annotated[Annotated[int, Meta(ge=0)] | None, "a whole number of bytes"] = None
    identity: Annotated[Annotated[str, Meta(pattern=r"\S")] | None, "a drafter's hash, as a string"] = None
    prefix_cache: Annotated[bool | None, "true or false"] = None
    lookup: Annotated[bool, "true or false"] = False
    shadow: _LogFile = None
    log: _LogFile = None
    log_token_ids: Annotated[bool, "true or false"] = False
    record: Annotated[_Text | None, "the path of the trace to write, as a string"] = None
    record_mib: Annotated[Annotated[int, Meta(ge=1)], "a positive whole number of MiB"] = DEFAULT_MIB

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given or () if name not in names]:
            raise ValueError(f"speculator_options has no {unknown[0]!r}; its keys are {', '.join(names)}")
        return cls(**{name: value for name, value in (given or {}).items() if value is not None})

    def __post_init__(self) -> None:
        convert_fields(self, " in speculator_options")
        if self.shadow and self.log:
            raise ValueError("speculator_options takes shadow or log, not both: a run is shadowed or live")
        if self.shadow and self.lookup:
            raise ValueError("speculator_options takes shadow or lookup, not both: a shadow verifies nothing")
        if self.log_token_ids and not (self.shadow or self.log):
            raise ValueError("log_token_ids in speculator_options needs shadow or log")
        if self.record and self.record in (self.shadow, self.log):
            raise ValueError(f"the log and the trace are the same file, {self.record}")
        self.metrics_address(0)

    def shares_prefixes(self, has_connector: bool) -> bool:
        """A KV connector loads hits into blocks whose ids were other salts', which would mix scopes."""
        return not has_connector if self.prefix_cache is None else self.prefix_cache

    def metrics_address(self, rank: int) -> str | None:
        """Each data-parallel rank takes the next port."""
        if self.metrics is None:
            return None
        address, port = parse_address(str(self.metrics))
        return f"{address}:{port and port + rank}"

    def connect(self) -> Client:
        timeout = self.timeout or (_SHADOW_SECONDS if self.shadow else _LIVE_SECONDS)
        memory: dict[str, Any] = {} if self.resend_bytes is None else {"resend_bytes": self.resend_bytes}
        return Client(
            self.endpoint,
            timeout,
            server_key=self.server_key,
            client_key=self.client_key,
            identity=self.identity,
            **memory,
        )

    def open_log(self) -> AcceptanceLog | None:
        path = self.shadow or self.log
        return AcceptanceLog(path, token_ids=self.log_token_ids) if path else None

    def open_trace(self, rank: int) -> Trace | None:
        """Each further data-parallel rank has a file of its own."""
        if self.record is None:
            return None
        return Trace(f"{self.record}.{rank}" if rank else self.record, max_mib=self.record_mib)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What vLLM compiles into its graphs and buffers, so that no later handshake can change it."""

    target: TargetShape
    layers: tuple[int, ...]  # vLLM's auxiliary state n is the one entering layer n, as a tap is
    num_drafts: int
    name: str | None = None  # the target's
    max_model_len: int = sys.maxsize
    window: int | None = None  # the drafter's, which only the launcher needs
    true_rows: int = sys.maxsize  # at a prefill chunk's end; DeepSeek-V4.1 leaves earlier taps zero
    shares_prefixes: bool = False  # whether steps carry tokens, for the sidecar's cache
    is_recorded: bool = False
    temperature_scale: float = 0.0  # from a request's temperature to its drafts'; 0 drafts greedily

    def check(self, info: ServerInfo) -> None:
        """Raises ValueError unless this drafter can serve the engine."""
        self.target.check(info)
        if not set(info.tap_layers) <= set(self.layers):
            raise ValueError(
                f"the drafter taps layers {list(info.tap_layers)}, "
                f"and vLLM was started for one that taps {list(self.layers)}"
            )
        self.check_drafts(served_drafts(info))

    def check_drafts(self, served: int) -> None:
        if self.num_drafts > served:
            raise ValueError(f"num_speculative_tokens is {self.num_drafts}, and the sidecar drafts {served}")

    def order(self, info: ServerInfo) -> list[int]:
        """Where each of the drafter's layers is among vLLM's states."""
        return [self.layers.index(layer) for layer in info.tap_layers]

    def rows(self, info: ServerInfo) -> int:
        """How many of a prompt's last rows to fetch. A cache wants all, and so does a trace."""
        if self.is_recorded or (self.shares_prefixes and PREFIX_CACHE in info.features):
            return min(info.max_model_len, self.true_rows)
        return min(info.window, self.true_rows)

    def check_taps(self, taps: Sequence[Any] | None) -> None:
        """vLLM's models pass over a layer that they cannot tap, without an error."""
        shapes = [tuple(tap.shape[1:]) for tap in taps or ()]
        if shapes != [(self.target.hidden_size,)] * len(self.layers):
            raise ValueError(
                f"the drafter needs a state of {self.target.hidden_size} values from each of the layers "
                f"{list(self.layers)}, and this model gives states of shapes {shapes}"
            )
