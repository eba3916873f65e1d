"""From a block's base logits to its drafts, confidences and margins.

Shapes: base is fp32 [B * n_out, draft vocabulary], hidden is [B * n_out, H], and anchors are [B].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from ...fused.reference.markov import picks_and_margins
from ...fused.reference.selector import selector_scores
from ...fused.types import Drafts, Draw, Sampling, Selector
from .parts import Parts, Product

Chooser = Callable[[int, Tensor], Tensor]  # from a block row and its bias to that row's tokens [B]


class Picker(Protocol):
    def pick(
        self, base: Tensor, hidden: Tensor, anchors: Tensor, out: Drafts, sampling: Sampling | None = None
    ) -> None:
        """Fills `out`. Ties go to the lowest id, and a non-finite logit gives a NaN margin."""

    def logits(self, base: Tensor, hidden: Tensor, anchors: Tensor, ids: Tensor) -> Tensor:
        """What each row picks from, as fp32 [B * n_out, N], had the block's drafts been `ids`."""


def biased(base: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    return (base.to(dtype) + bias.to(dtype)).float()


def predecessors(anchors: Tensor, ids: Tensor) -> Tensor:
    """[B * n_out]: the token before each draft."""
    return torch.cat([anchors[:, None], ids[:, :-1]], 1).flatten()


def _confide_in_margins(out: Drafts) -> None:
    """Without a confidence head: the best token's lead over the second, in a softmax of the two."""
    torch.tanh(out.margins * 0.5, out=out.confidences)


class FusedPicker:
    """The vanilla Markov head, whose bias depends on the token before alone. One op picks a whole block."""

    def __init__(self, parts: Parts, *, confidence_head: bool = True) -> None:
        self._head, self._bias = parts.markov_head(), parts.markov_bias()
        self._confidence_head = confidence_head

    def pick(
        self, base: Tensor, hidden: Tensor, anchors: Tensor, out: Drafts, sampling: Sampling | None = None
    ) -> None:
        self._head(base, hidden, anchors, out, sampling)
        if not self._confidence_head:
            _confide_in_margins(out)

    def logits(self, base: Tensor, hidden: Tensor, anchors: Tensor, ids: Tensor) -> Tensor:
        biases = torch.stack([self._bias(tokens) for tokens in (anchors, *ids.T[:-1])], 1)
        return biased(base, biases.flatten(0, 1), hidden.dtype)


@dataclass(frozen=True)
class SelectorPicker:
    """DFlash2's selector. One op picks a whole block."""

    selector: Selector
    projection: Product
    select_drafts: Callable[..., None]

    def pick(
        self, base: Tensor, hidden: Tensor, anchors: Tensor, out: Drafts, sampling: Sampling | None = None
    ) -> None:
        self.select_drafts(base, self.projection(hidden), anchors, self.selector, out, sampling)

    def logits(self, base: Tensor, hidden: Tensor, anchors: Tensor, ids: Tensor) -> Tensor:
        return selector_scores(base, self.projection(hidden), predecessors(anchors, ids), self.selector)


@dataclass(frozen=True)
class ScaledPicker:
    """A positive scale on the biased logits changes no ranking: only margins, and a draw's temperature."""

    unscaled: Picker
    scale: float
    confidence_head: bool

    def pick(
        self, base: Tensor, hidden: Tensor, anchors: Tensor, out: Drafts, sampling: Sampling | None = None
    ) -> None:
        if sampling:
            controls = sampling.controls._replace(temperatures=sampling.controls.temperatures / self.scale)
            sampling = sampling._replace(controls=controls)
        self.unscaled.pick(base, hidden, anchors, out, sampling)
        out.margins.mul_(self.scale)
        if not self.confidence_head:
            _confide_in_margins(out)

    def logits(self, base: Tensor, hidden: Tensor, anchors: Tensor, ids: Tensor) -> Tensor:
        return self.unscaled.logits(base, hidden, anchors, ids) * self.scale


class Affine(NamedTuple):
    product: Product
    bias: Tensor

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.product(torch.cat(inputs, 1)) + self.bias


@dataclass(frozen=True)
class StatefulMarkov:
    """A Markov head whose bias depends on the row's hidden state too."""

    kind: Literal["gated", "rnn"]
    embedding: Tensor  # [V, rank]
    mixer: Affine
    projection: Product

    def step(self, tokens: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """One row's bias, and the state for the next. A block starts with none."""
        dtype = hidden.dtype
        embedded = self.embedding[tokens].to(dtype)
        if self.kind == "gated":
            return self.projection((_sigmoid(self.mixer(hidden, embedded)) * embedded).to(dtype)), None
        state = torch.zeros_like(embedded) if state is None else state
        gate, update, output = self.mixer(state, embedded, hidden).chunk(3, 1)
        kept = _sigmoid(gate)
        return self.projection(output.tanh().to(dtype)), (kept * state + (1 - kept) * update.tanh()).to(dtype)


def _sigmoid(x: Tensor) -> Tensor:
    """On a CPU, torch's own gives a vector's tail other bits than its body, so a row's would vary."""
    return 0.5 + 0.5 * (0.5 * x).tanh()


@dataclass(frozen=True)
class StepwisePicker:
    """The gated and rnn Markov heads, or none. Sums run on the back end, and torch does only what is exact or
    elementwise, so a row's bits don't depend on its batch."""

    markov: StatefulMarkov | None
    confidence: Affine | None
    confidence_reads_markov: bool
    target_ids: Tensor | None
    sample_draft: Callable[..., Draw]

    def pick(
        self, base: Tensor, hidden: Tensor, anchors: Tensor, out: Drafts, sampling: Sampling | None = None
    ) -> None:
        blocks, draws = base.unflatten(0, out.ids.shape), list[Draw]()
        if self.markov is None and sampling is None:  # no row waits for another
            logits = blocks.to(hidden.dtype).float()
            out.ids.copy_(self._best(logits))
            self._score(logits, [hidden], out)
            return

        def choose(row: int, bias: Tensor) -> Tensor:
            if sampling is None:
                out.ids[:, row] = tokens = self._best(biased(blocks[:, row], bias, hidden.dtype))
                return tokens
            noise = row, sampling.controls, sampling.lasts
            draws.append(self.sample_draft(blocks, bias, *noise, self.target_ids, hidden.dtype))
            return draws[-1].picks

        before, biases = self._follow(base, hidden, anchors, choose)
        if sampling:
            sampling.write(draws, out.ids)
        features = [hidden]
        if self.markov and self.confidence_reads_markov:
            features.append(self.markov.embedding[torch.stack(before, 1).flatten()].to(hidden.dtype))
        self._score(biased(blocks, biases, hidden.dtype), features, out)

    def logits(self, base: Tensor, hidden: Tensor, anchors: Tensor, ids: Tensor) -> Tensor:
        biases = self._follow(base, hidden, anchors, lambda row, _: ids[:, row])[1]
        return biased(base, biases.flatten(0, 1), hidden.dtype)

    def _follow(
        self, base: Tensor, hidden: Tensor, anchors: Tensor, choose: Chooser
    ) -> tuple[list[Tensor], Tensor]:
        """Each row's predecessors, and the biases, along the tokens that `choose` gives."""
        states = hidden.unflatten(0, (len(anchors), -1))
        tokens, biases, state = [anchors], [], None
        for row in range(states.shape[1]):
            if self.markov:
                bias, state = self.markov.step(tokens[-1], states[:, row], state)
            else:
                bias = base.new_zeros(len(anchors), base.shape[1])
            biases.append(bias)
            tokens.append(choose(row, bias))
        return tokens[:-1], torch.stack(biases, 1)

    def _best(self, logits: Tensor) -> Tensor:
        picks = logits.argmax(-1)
        return picks if self.target_ids is None else self.target_ids[picks]

    def _score(self, logits: Tensor, features: list[Tensor], out: Drafts) -> None:
        out.margins.copy_(picks_and_margins(logits.clone())[1])
        if self.confidence:
            out.confidences.copy_(_sigmoid(self.confidence(*features)).view_as(out.confidences))
        else:
            _confide_in_margins(out)
