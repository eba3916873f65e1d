"""What both ends of the wire agree on. CONTRACT.md is the specification."""

from dataclasses import dataclass, fields
from enum import StrEnum
from functools import cached_property
from typing import Any

import msgpack
import numpy as np
import zmq

VERSION = 1
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5599"
SAMPLING = "sampling"  # the feature's name in the handshake
MAX_TOP_K = 32
_LONGEST_NAME = 128
MAX_SEED = (1 << 63) - 1

# Plain ints: combining pyzmq's enum flags costs as much as sending a small frame.
NO_WAIT = int(zmq.DONTWAIT)
MORE_NO_WAIT = int(zmq.DONTWAIT | zmq.SNDMORE)


class Status(StrEnum):
    """How a step ended. Only `OK` and `PARTIAL` come with drafts."""

    OK = "ok"
    PARTIAL = "partial"

    # The server's verdict on one entry.
    BAD_TAPS = "bad_taps"
    OUT_OF_RANGE = "out_of_range"
    UNKNOWN_REQUEST = "unknown_request"
    FULL = "full"
    UNSUPPORTED_DEPTH = "unsupported_depth"
    NON_FINITE = "non_finite"

    # The server's verdict on a whole message.
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    UNSUPPORTED_VERSION = "unsupported_version"
    UNSUPPORTED_OP = "unsupported_op"
    UNKNOWN_SESSION = "unknown_session"
    STALE = "stale"
    BUSY = "busy"
    FAILED = "failed"

    # The client's own; these never travel.
    TIMEOUT = "timeout"
    UNAVAILABLE = "unavailable"
    CATCHING_UP = "catching_up"
    WRONG_DRAFTER = "wrong_drafter"
    BAD_REPLY = "bad_reply"


OK, PARTIAL = Status.OK, Status.PARTIAL  # before Python 3.12, reading an enum's member runs Python code


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a server accepts. It announces them in the handshake."""

    max_header_bytes: int = 64 << 10
    max_frame_bytes: int = 16 << 20
    max_message_bytes: int = 32 << 20
    max_entries: int = 64
    max_rows: int = 8192
    max_request_bytes: int = 256
    max_nesting: int = 8
    max_sessions: int = 1024
    max_queue: int = 64

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not int or value < 1:
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
        if self.max_request_bytes < _LONGEST_NAME:
            raise ValueError(f"max_request_bytes must be at least {_LONGEST_NAME}, which clients rely on")


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """The handshake: which drafter a server runs, and what it accepts."""

    family: str
    identity: str
    target: str | None
    hidden_size: int
    vocab_size: int
    tap_layers: tuple[int, ...]
    target_layers: int | None
    block_size: int
    window: int
    max_model_len: int
    slots: int
    device: str
    dtype: str
    kv_format: str
    backend: str
    depths: tuple[int, ...]
    limits: Limits
    idle_timeout: float
    features: tuple[str, ...] = ()
    first_draft_row: int = 0
    """1 where the anchor's own row predicts nothing, so that a block has one draft fewer than its depth."""
    window_is_limit: bool = False
    """Whether the drafter would use older rows too. A request that outgrows the window is then `partial`."""
    calibration: tuple[float, ...] | None = None
    """The temperatures that the server applies to confidences, by draft position, if it is calibrated."""
    calibration_biases: tuple[float, ...] | None = None
    """What it then adds to each confidence's logit."""

    @cached_property
    def tap_width(self) -> int:
        return len(self.tap_layers) * self.hidden_size


class TapFormat:
    """A float format of tap frames, seen as integers so that bfloat16 needs no library."""

    def __init__(self, name: str, itemsize: int, infinity: int) -> None:
        self.name = name
        self.itemsize = itemsize
        self.bits = np.dtype(f"<u{itemsize}")
        self._signed = np.dtype(f"<i{itemsize}")
        self._infinity = infinity
        self._negative_infinity = infinity | 1 << (8 * itemsize - 1)

    def all_finite(self, bits: np.ndarray) -> bool:
        """Two maxima and no temporary: signed order finds +inf and +NaN, unsigned order their negatives."""
        if not bits.size:
            return True
        signed = bits.view(
            self._signed
        )  # argmax, because max sets up a ufunc, which takes longer than the scan
        return (
            bits.item(bits.argmax()) < self._negative_infinity
            and signed.item(signed.argmax()) < self._infinity
        )


TAP_FORMATS = {
    "bfloat16": TapFormat("bfloat16", 2, 0x7F80),
    "float16": TapFormat("float16", 2, 0x7C00),
    "float32": TapFormat("float32", 4, 0x7F800000),
}


def held_after(held: range, position: int, rows: int, window: int) -> range:
    """The positions that a window holds once `rows` rows are written from `position` on."""
    start, stop = held.start if held.start < position <= held.stop else position, position + rows
    return range(start if stop - start <= window else stop - window, stop)


def unpack_header(frame: Any) -> dict[str, Any]:
    """Decodes a header, or raises ValueError. The caps stop a few bytes from claiming huge containers."""
    try:
        header = msgpack.unpackb(frame, max_array_len=1024, max_map_len=256)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"the header is not usable msgpack ({type(error).__name__})") from None
    if type(header) is not dict:
        raise ValueError("the header is not a map")
    return header
