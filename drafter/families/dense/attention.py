"""What a dense drafter's block rows see."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    sliding_causal: bool = True  # inside the block
    full_causal: bool = False
