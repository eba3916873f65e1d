"""The options that every engine's adapter takes from its user."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Self

from msgspec import Meta

from ..client import Client
from ..protocol.endpoints import DEFAULT_ENDPOINT
from ..protocol.scrapes import parse_address
from .fields import convert_fields
from .log.file import AcceptanceLog
from .trace.writer import DEFAULT_MIB, Trace

LIVE_SECONDS, _SHADOW_SECONDS = 0.05, 1.0  # no step waits for a shadow's call

Wait = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_KeyFile = Annotated[str | None, "a key file's path, as a string"]
Text = Annotated[str, Meta(min_length=1)]
_LogFile = Annotated[Text | None, "the path of the log to write, as a string"]


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Times are in seconds."""

    PLACE: ClassVar[str]  # what the engine's user calls them, for errors

    endpoint: Annotated[str | list[str], "a string or a list of strings"] = DEFAULT_ENDPOINT
    timeout: Annotated[Wait | None, "a positive number of seconds"] = None
    metrics: Annotated[Annotated[int, Meta(ge=0)] | Text | None, "a port, or HOST:PORT"] = None
    server_key: _KeyFile = None
    client_key: _KeyFile = None
    resend_bytes: Annotated[Annotated[int, Meta(ge=0)] | None, "a whole number of bytes"] = None
    identity: Annotated[Annotated[str, Meta(pattern=r"\S")] | None, "a drafter's hash, as a string"] = None
    lookup: Annotated[bool, "true or false"] = False
    shadow: _LogFile = None
    log: _LogFile = None
    log_token_ids: Annotated[bool, "true or false"] = False
    record: Annotated[Text | None, "the path of the trace to write, as a string"] = None
    record_mib: Annotated[Annotated[int, Meta(ge=1)], "a positive whole number of MiB"] = DEFAULT_MIB

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given or () if name not in names]:
            raise ValueError(f"{cls.PLACE} has no {unknown[0]!r}; its keys are {', '.join(names)}")
        return cls(**{name: value for name, value in (given or {}).items() if value is not None})

    def __post_init__(self) -> None:
        convert_fields(self, f" in {self.PLACE}")
        if self.shadow and self.log:
            raise ValueError(f"{self.PLACE} takes shadow or log, not both: a run is shadowed or live")
        if self.shadow and self.lookup:
            raise ValueError(f"{self.PLACE} takes shadow or lookup, not both: a shadow verifies nothing")
        if self.log_token_ids and not (self.shadow or self.log):
            raise ValueError(f"log_token_ids in {self.PLACE} needs shadow or log")
        if self.record and self.record in (self.shadow, self.log):
            raise ValueError(f"the log and the trace are the same file, {self.record}")
        self.metrics_address(0)

    def metrics_address(self, rank: int) -> str | None:
        """Each data-parallel rank takes the next port."""
        if self.metrics is None:
            return None
        first = parse_address(str(self.metrics))
        return f"{first.address}:{first.port and first.port + rank}"

    def connect(self) -> Client:
        timeout = self.timeout or (_SHADOW_SECONDS if self.shadow else LIVE_SECONDS)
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
