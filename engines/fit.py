"""Whether a drafter was made for a target, and which of its blocks to ask for."""

from dataclasses import dataclass
from typing import Any

from ..protocol.info import MOST_PADDING, ServerInfo, served_depth
from ..protocol.text import printable


@dataclass(frozen=True)
class TargetShape:
    hidden_size: int
    vocab_size: int
    layers: int

    def holds(self, vocab_size: int) -> bool:
        """Whether the target has this vocabulary, with or without padding after it."""
        return 0 <= self.vocab_size - vocab_size <= MOST_PADDING

    def check(self, info: Any) -> None:
        """Raises ValueError, naming every difference, unless a handshake or its like suits this target."""
        sizes = (
            ("hidden size", info.hidden_size, self.hidden_size),
            ("vocabulary size", None if self.holds(info.vocab_size) else info.vocab_size, self.vocab_size),
            ("layer count", info.target_layers, self.layers),
        )
        faults = [
            f"it expects a {name} of {expected}, and the target's is {actual}"
            for name, expected, actual in sizes
            if expected not in (None, actual)
        ]
        if max(info.tap_layers) > self.layers:
            faults.append(f"it taps layer {max(info.tap_layers)}, and the target has {self.layers} layers")
        if faults:
            made_for = f" (it was made for {printable(info.target)})" if info.target else ""
            raise ValueError(f"the drafter does not fit this target{made_for}: {'; '.join(faults)}")


def served_drafts(info: ServerInfo) -> int:
    """The drafts that a block of the served depth yields."""
    return served_depth(info) - info.first_draft_row
