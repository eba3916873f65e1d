"""How a family describes its weights: every name and shape, derived from the config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

DRAFT_TO_TARGET = "d2t"
KEPT_TOKENS = "t2d"
MARKOV_HEAD = "markov_head"  # the part's name, whatever its tensors are called
EXPERT_MATRICES = ("w1", "w3", "w2")  # gate, up, down


def slice_names(name: str, groups: int) -> list[str]:
    """exllamav3 stores a grouped linear as one linear a group."""
    return [f"{name}.slice.{group}" for group in range(groups)]


class MarkovNames(NamedTuple):
    """The tensors of a vanilla Markov head and of the confidence head beside it.

    `projection` and `confidence` name linears instead where they are stored quantised.
    """

    embedding: str
    projection: str
    confidence: str | None
    confidence_bias: str | None = None


class Bank(NamedTuple):
    routed: Sequence[str]
    shared: str
    swiglu_limit: float


@dataclass(frozen=True, kw_only=True)
class Layout:
    tensors: dict[str, tuple[int, ...]]  # float tensors, stored as they are used
    linears: dict[str, tuple[int, int]]  # (in, out), each in any of the formats
    unquantized: frozenset[str]  # the linears that `dspark quantize` leaves as they are
    ignored: frozenset[str]  # may be stored, and is never used
    embedding: str  # among the tensors
    head: str  # among the linears
    target_embedding: str | None = None  # its name in the target, if the checkpoint says
    pruned: bool  # whether a `d2t` maps the head's outputs to the target's tokens
    markov: MarkovNames | None
    banks: Mapping[str, Bank] = field(default_factory=dict)  # by prefix
    components: Sequence[tuple[str, str]]  # a weight belongs to the first whose marker is in its name

    def component_of(self, name: str) -> str:
        """The row of the memory table and of the time breakdown that a weight belongs to."""
        if name in (self.embedding, self.head, DRAFT_TO_TARGET):
            return "embedding" if name == self.embedding else "head"
        return next(component for marker, component in self.components if marker in name)
