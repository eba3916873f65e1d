"""What the families' models share. A model is the maths alone: it knows no graphs, sockets or back ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...fused.types import Context, Drafts, Norm, Readers, Sampling, SamplingControls
from .heads import Picker
from .parts import Parts, Product

Observer = Callable[[str, Tensor], None]


def unobserved(name: str, value: Tensor) -> None:
    pass


class Anchors(NamedTuple):
    ids: Tensor  # [B]
    rows: Tensor  # [B, H]: their embeddings, in the activation dtype


class Paged(NamedTuple):
    """What a step's full-attention layers use in place of the ring."""

    pool: Tensor  # [those layers, pages, page rows, ring width]
    table: Tensor  # as in `Listing`
    starts: Tensor  # [B], in place of the context's
    owners: Tensor  # [inserted rows]: their slots
    pages: Tensor  # [inserted rows]


class Model(ABC):
    """Turns taps into context rows, and a context and an anchor into drafts.

    The ring is [stages, slots, window, ring width]. It is an argument: the model holds no state.
    With `paged`, it has only the stages that the config doesn't list as paged.
    """

    picker: Picker
    embedding: Tensor  # [V, H]. It need not be on the device: a step is handed its anchors' rows

    def __init__(self, parts: Parts, head: str, tap_projection: str, tap_norm: Norm) -> None:
        self._ops, self._dtype, self._device = parts.ops, parts.dtype, parts.device
        self.head: Product = parts.linear(
            head
        )  # first: repacking briefly holds it twice, and it is the largest
        self._tap_projection, self._tap_norm = parts.linear(tap_projection, wide_sums=True), tap_norm

    def embed(self, tokens: Tensor) -> Tensor:
        """Not for a step, since it may cross from the host."""
        return self.embedding[tokens.to(self.embedding.device)].to(self._device, self._dtype, copy=True)

    def main_x(self, taps: Tensor, readers: Readers = ()) -> Tensor:
        projected = self._tap_projection(self._ops.prescale_taps(taps, [self._tap_projection]))
        return self._ops.rms_norm(projected, self._tap_norm, self._dtype, readers)

    def base_logits(self, normed: Tensor) -> Tensor:
        """fp32 [rows, N]: all that doesn't depend on earlier drafts."""
        return self.head(normed)

    @abstractmethod
    def insert(
        self, ring: Tensor, slots: Tensor, positions: Tensor, taps: Tensor, paged: Paged | None = None
    ) -> None: ...

    @abstractmethod
    def run_block(
        self,
        ring: Tensor,
        context: Context,
        anchor_rows: Tensor,
        last_position: Tensor,
        depth: int,
        n_out: int,
        observe: Observer = unobserved,
        paged: Paged | None = None,
    ) -> tuple[Tensor, Tensor]:
        """For each block's first n_out drafting rows: what the picker reads, and what the head reads."""

    def draft(
        self,
        ring: Tensor,
        context: Context,
        anchors: Anchors,
        last_position: Tensor,
        depth: int,
        out: Drafts,
        observe: Observer | None = None,
        paged: Paged | None = None,
    ) -> None:
        n_out, observe = out.ids.shape[1], observe or unobserved
        hidden, normed = self.run_block(
            ring, context, anchors.rows, last_position, depth, n_out, observe, paged
        )
        base = self.base_logits(normed)
        observe("head_hidden", hidden)
        observe("base_logits", base)
        self.picker.pick(base, hidden, anchors.ids, out)

    def sample(
        self,
        ring: Tensor,
        context: Context,
        anchors: Anchors,
        last_position: Tensor,
        depth: int,
        out: Drafts,
        controls: SamplingControls,
        candidates: tuple[Tensor, Tensor],
        paged: Paged | None = None,
    ) -> None:
        """Like `draft`, but each draft is drawn. `candidates` gets what from: ids and probabilities."""
        hidden, normed = self.run_block(
            ring, context, anchors.rows, last_position, depth, out.ids.shape[1], paged=paged
        )
        sampling = Sampling(controls, context.lasts, *candidates)
        self.picker.pick(self.base_logits(normed), hidden, anchors.ids, out, sampling)

    def biased_logits(self, base: Tensor, hidden: Tensor, anchors: Tensor, ids: Tensor) -> Tensor:
        """The logits [B * n_out, N] that `ids` were picked from. A step never writes them out."""
        return self.picker.logits(base, hidden, anchors, ids)
