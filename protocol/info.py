"""What a drafter says of itself, and what a server adds to that in the handshake."""

from dataclasses import dataclass, fields
from functools import cached_property
from math import isfinite

SAMPLING, DEADLINES, SHARED_MEMORY = "sampling", "deadlines", "shared_memory"  # features, in the handshake
PREFIX_CACHE, DRAINING = "prefix_cache", "draining"
LEAST_TEMPERATURE, MOST_TEMPERATURE, MOST_BIAS = 0.05, 20.0, 10.0  # of a calibration
MOST_PADDING = 1024  # a target's rows beyond the drafter's vocabulary; with more, it is another one
_LONGEST_NAME = 128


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
class DrafterInfo:
    """What an engine must know to feed a drafter, and what tells one drafter from another."""

    family: str
    """deepseek_v41, deepseek_v4 or dense."""
    identity: str
    """A hash of the weights, in hex. It doesn't depend on sharding or location."""
    fingerprint: str | None = None
    """A hash of the weights, the config's maths and the KV format. None from a server of release 0.1."""
    target: str | None = None
    """The model it was trained for, if the checkpoint names one."""
    hidden_size: int
    vocab_size: int
    tap_layers: tuple[int, ...]
    """The target layers that the taps enter, in the order in which they are joined."""
    target_layers: int | None = None
    """None if the checkpoint doesn't say, and its target was not opened."""
    block_size: int
    """The trained block's rows."""
    first_draft_row: int = 0
    """1 where the anchor's own row predicts nothing, so that a block has one draft fewer than it has rows."""
    window: int
    """The context rows that a slot keeps."""
    window_is_limit: bool = False
    """Whether the drafter would use older rows too, if its window held them."""
    max_model_len: int
    slots: int
    device: str
    dtype: str
    kv_format: str
    backend: str

    @cached_property
    def tap_width(self) -> int:
        return len(self.tap_layers) * self.hidden_size


@dataclass(frozen=True, kw_only=True)
class ServerInfo(DrafterInfo):
    """The handshake: which drafter a server runs, and what it accepts."""

    depths: tuple[int, ...]
    limits: Limits
    idle_timeout: float
    features: tuple[str, ...] = ()
    calibration: tuple[float, ...] | None = None
    """The temperatures that the server applies to confidences, by draft position, if it is calibrated."""
    calibration_biases: tuple[float, ...] | None = None
    """What it then adds to each confidence's logit."""

    def __post_init__(self) -> None:
        sizes = (
            self.hidden_size,
            self.vocab_size,
            self.block_size,
            self.window,
            self.max_model_len,
            self.slots,
        )
        layers = () if self.target_layers is None else (self.target_layers,)
        positive = *sizes, *layers, *self.depths, self.idle_timeout, *(self.calibration or ())
        fitted = *(self.calibration or ()), *(self.calibration_biases or ())
        if not all(value > 0 for value in positive) or not all(map(isfinite, fitted)):
            raise ValueError("a size, a depth, the idle timeout or the calibration is out of range")
        if min(self.tap_layers, default=-1) < 0 or self.first_draft_row not in (0, 1):
            raise ValueError("tap_layers or first_draft_row is out of range")


def served_depth(info: ServerInfo) -> int:
    """The trained block drafts best, even if only its first drafts are used."""
    return info.block_size if info.block_size in info.depths else max(info.depths, default=0)
