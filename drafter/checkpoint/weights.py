"""What a drafter is built from: a checkpoint, or synthetic weights."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ...exl3.formats import Matrix
from ..model.config import Config
from ..model.layout import Layout


class Weights(Protocol):
    """A source of a drafter's weights, on the CPU, under the layout's names. Any may be read again."""

    config: Config
    layout: Layout
    target: str | None
    on_read: Callable[[int], None]  # told each weight's bytes, the first time it is read

    @property
    def nbytes(self) -> int: ...

    def tensor_outline(self, name: str) -> Tensor:
        """A meta tensor: the dtype and shape, without reading anything."""

    def matrix_outline(self, name: str) -> Matrix: ...

    def tensor(self, name: str) -> Tensor: ...

    def matrix(self, name: str) -> Matrix: ...

    def target_ids(self) -> Tensor | None:
        """Each draft id's target id, if the vocabulary is pruned."""

    def frequent_tokens(self) -> list[int]:
        """The tokens whose Markov rows are worth caching, most useful first."""

    def identity(self) -> str: ...
