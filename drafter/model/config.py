"""What every family's config says, under plain names and in one set of conventions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from ...fused.types import KvFormat

MarkovKind = Literal["vanilla", "gated", "rnn", "none"]

QUANTIZED_KEY = "dspark_format_version"  # in the quantization_config that `dspark quantize` writes
QUANTIZED_VERSION = 1
MAX_DEPTH = 16
MAX_GRAPH_BATCH = 256
MAX_GRAPH_ROWS = 4096
MAX_SIZE = 1 << 24  # of a vocabulary or a matrix's side
MAX_WINDOW = 1 << 20
_REWIND_ROWS = 64  # spare rows in a ring beside paged layers, so that a short rewind costs it nothing


@dataclass(frozen=True, kw_only=True)
class Config(ABC):
    window_is_adjustable: ClassVar[bool] = False

    family: str
    vocab_size: int
    hidden_size: int
    target_layers: int | None  # None if neither the checkpoint nor its target's config was there to say
    tap_layers: tuple[int, ...]  # the target layers that the taps enter
    max_positions: int
    stages: int
    block_size: int  # rows
    first_draft_row: int = 0  # 1 where the anchor's own row predicts nothing
    noise_token: int
    window: int  # context rows kept per slot
    head_size: int
    norm_eps: float
    markov_rank: int
    markov_kind: MarkovKind = "vanilla"
    confidence_head: bool = True
    # How the checkpoint was written, which is no part of the maths.
    renames: Mapping[str, str] = field(default_factory=dict, compare=False)  # parts of tensors' names
    unread_keys: tuple[str, ...] = field(default=(), compare=False)

    @property
    def tap_width(self) -> int:
        return len(self.tap_layers) * self.hidden_size

    @property
    def default_depths(self) -> tuple[int, int]:
        return max(self.block_size - 1, self.first_draft_row + 1), self.block_size

    @property
    def window_is_limit(self) -> bool:
        return self.reach is None or self.window < self.reach

    @property
    def paged_stages(self) -> tuple[bool, ...]:
        """Which stages attend to all of the context, and so keep it in pages. The others have rings."""
        return (False,) * self.stages

    @property
    def ring_reach(self) -> int:
        """The most context rows that a stage with a ring sees; 0 if none has one."""
        return self.window

    @property
    def ring_rows(self) -> int:
        return min(self.window, self.ring_reach + _REWIND_ROWS)

    def kv_format(self, asked: str | None) -> KvFormat:
        """How ring rows are rounded: as asked, or else as this family does."""
        if asked not in (None, "none"):
            raise ValueError(f"a {self.family} drafter's KV format must be none, not {asked!r}")
        return "none"

    @property
    @abstractmethod
    def draft_vocab_size(self) -> int: ...

    @property
    @abstractmethod
    def target(self) -> str | None:
        """The model that it was trained for, if the checkpoint names one."""

    @property
    @abstractmethod
    def ring_width(self) -> int:
        """The values that one stage keeps for one context row."""

    @property
    @abstractmethod
    def reach(self) -> int | None:
        """The context rows that it was trained to see; None for all of them."""
