"""The headers on the wire. A field that is None is left out, which means the same as nil."""

from typing import Annotated, Any, Generic, TypeVar

import msgpack
import msgspec
import zmq
from msgspec import Meta, Raw, Struct
from msgspec.msgpack import Decoder

from .info import ServerInfo

VERSION = 1

# Plain ints: combining pyzmq's enum flags costs as much as sending a small frame.
NO_WAIT = int(zmq.DONTWAIT)
MORE_NO_WAIT = int(zmq.DONTWAIT | zmq.SNDMORE)

_Typed = TypeVar("_Typed")
_Array = Annotated[list[_Typed], Meta(max_length=1024)]  # or a few bytes could claim a huge one
_Natural = Annotated[int, Meta(ge=0)]
_Length = Annotated[int, Meta(ge=1)]
MOST_SECONDS = 1e12
KEY_BYTES = 16  # of a hash of a request's first tokens
_LEAST_CHANCE = 2.0**-149  # the least that stays positive in float32


class Header(Struct, omit_defaults=True):
    """What every message from a client has, and all of `stats`."""

    v: int
    op: str
    id: _Natural


class HelloHeader(Header):
    notices: bool | None = None  # the client reads messages that answer none of its own
    may_move: bool | None = None  # it knows of other replicas, so a draining server should wait for it


class SessionHeader(Header):
    """All of `bye`."""

    session: bytes


class Entry(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Values out of range are well formed: they spoil their own entry, and not the message."""

    request: str
    position: int
    rows: int
    dtype: str
    anchor: int | None = None
    open: bool | None = None
    temperature: float | None = None
    seed: int | None = None
    top_k: int | None = None
    keys: bytes | None = None  # of the first `position` tokens, and of each length through the last row
    restore: bool | None = None
    store: bool | None = None


class StepHeader(SessionHeader, forbid_unknown_fields=True):
    """A reader must take unknown fields out of this and its entries first, and check their nesting."""

    release: _Array[str] | None = None
    entries: _Array[Entry] | None = None
    depth: _Length | None = None
    n_out: _Length | None = None
    margins: bool | None = None
    seconds_left: Annotated[float, Meta(ge=0, le=MOST_SECONDS)] | None = None
    sent_at: Annotated[float, Meta(ge=-MOST_SECONDS, le=MOST_SECONDS)] | None = None
    share: bool | None = None
    offset: _Natural | None = None  # of the entries' rows in shared memory; there are no tap frames then
    stays: bool | None = None  # to a draining server: the requests have nowhere to go


class Reply(Struct, omit_defaults=True, kw_only=True):
    """What every reply has, and all of a refusal."""

    v: int
    id: int | None
    status: str  # not a Status, since a later release may add to those
    detail: str | None = None
    draining: Annotated[float, Meta(ge=0, le=MOST_SECONDS)] | None = None  # the most seconds until it stops


class Notice(Reply):
    """Sent unasked, with no `id`, when a server begins to drain and when it stops."""

    session: Annotated[bytes, Meta(max_length=64)]
    gone: bool | None = None


class HelloReply(Reply):
    session: Annotated[bytes, Meta(max_length=64)]
    info: ServerInfo


class StatsReply(Reply):
    info: ServerInfo
    stats: dict[str, Any]


class SharedMemory(Struct):
    pid: _Natural
    descriptor: _Natural
    name: Annotated[str, Meta(max_length=64)]
    size: _Natural
    steps: _Natural  # the descriptors of its pipes
    replies: _Natural


class Result(Struct, omit_defaults=True, gc=False):
    status: str
    detail: str | None = None
    held: tuple[int, int] | None = None  # None: the entry was not applied
    ids: _Array[_Natural] | None = None
    confidences: _Array[Annotated[float, Meta(ge=0, le=1)]] | None = None
    margins: _Array[Annotated[float, Meta(ge=0, le=1e300)]] | None = None
    candidate_ids: _Array[_Array[_Natural]] | None = None
    candidate_probabilities: _Array[_Array[Annotated[float, Meta(ge=_LEAST_CHANCE, le=1)]]] | None = None


class StepReply(Reply, Generic[_Typed]):
    """Of Results. If any is bad, a client reads them Raw and each by itself, so that it spoils no other."""

    results: _Array[_Typed]
    drafter_seconds: float | None = None
    memory: SharedMemory | None = None


SoundStepReply, RawStepReply = StepReply[Result], StepReply[Raw]
pack_header = msgspec.msgpack.encode
_DECODERS: dict[Any, Any] = {
    kind: Decoder(kind) for kind in (StepHeader, Reply, Notice, SoundStepReply, RawStepReply, Result)
}


def decode_as(kind: type[_Typed], packed: Any) -> _Typed:
    """Unpacks and checks in one pass, for what travels in every round. Raises ValueError."""
    try:
        return _DECODERS[kind].decode(packed)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def unpack_header(frame: Any) -> dict[str, Any]:
    """Unpacks any map, or raises ValueError. msgspec has no such caps for fields that it doesn't know."""
    try:
        header = msgpack.unpackb(frame, max_array_len=1024, max_map_len=256)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"the header is not usable msgpack ({type(error).__name__})") from None
    if type(header) is not dict:
        raise ValueError("the header is not a map")
    return header


def read_as(kind: type[_Typed], fields: Any) -> _Typed:
    """Checks an unpacked map against its type. The ValueError names a field, but quotes no value."""
    try:
        return msgspec.convert(fields, kind, builtin_types=(bytes,))  # or text would pass for base64
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
