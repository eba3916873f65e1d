"""From a corpus to training batches: the draft vocabulary, the target's labels, and anchors."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .writer import Written

ANCHORS_PER_TEXT = 36
_LABELS_KEPT = 8
_LABEL_TEMPERATURE = 0.6  # sharpened, since acceptance under greedy decoding rewards only the best token


def tokens_by_frequency(texts: Sequence[Written], vocab_size: int) -> Tensor:
    """Ranked by how many texts use them, so that one looping answer can't promote its tokens."""
    counts = torch.zeros(vocab_size)
    for text in texts:
        counts[text.tokens[text.prompt_length :]] += 1
        counts[text.tokens[: text.prompt_length]] += 0.25  # answers quote their prompts
    return counts.argsort(descending=True, stable=True)


@dataclass(frozen=True)
class Example:
    """A text cut to one window. Row j of the labels describes the token after answer token j."""

    tokens: Tensor  # [n + 1]
    taps: Tensor  # [n, taps, hidden]
    first_anchor: int
    label_ids: Tensor  # [n - first_anchor, kept]: draft ids, best first
    label_probabilities: Tensor


def make_example(text: Written, head: Tensor, window: int) -> Example | None:
    """`head` is the target's, cut to the draft vocabulary. An answer of one token teaches nothing."""
    cut = max(0, len(text.states) - window)
    first_anchor = max(text.prompt_length, cut + 1)
    if first_anchor >= len(text.states):
        return None
    logits, ids = (
        (text.states[first_anchor:, -1].to(head) @ head.T).float().topk(min(_LABELS_KEPT, len(head)))
    )
    probabilities = (logits / _LABEL_TEMPERATURE).softmax(1)
    return Example(
        text.tokens[cut:], text.states[cut:, :-1], first_anchor - cut, ids.cpu(), probabilities.cpu()
    )


class Batch(NamedTuple):
    """S texts with B = S * ANCHORS_PER_TEXT anchors. Shapes are fixed, so the loss compiles once."""

    taps: Tensor  # [S, window, tap width]
    lasts: Tensor  # [B]: the position before each anchor
    tokens: Tensor  # [B, depth + 1]: the anchor, then what really followed
    label_ids: Tensor  # [B, depth, kept]
    label_probabilities: Tensor  # [B, depth, kept]
    known: Tensor  # bool [B, depth]: False past the end of the text


def make_batch(examples: Sequence[Example], anchors: Sequence[Tensor], window: int, depth: int) -> Batch:
    taps = torch.zeros(len(examples), window, *examples[0].taps.shape[1:], dtype=examples[0].taps.dtype)
    fields = []
    for row, (example, positions) in enumerate(zip(examples, anchors, strict=True)):
        length = len(example.taps)
        taps[row, :length] = example.taps
        block = positions[:, None] + torch.arange(depth + 1)
        labelled = block[:, :-1].clamp(max=length - 1) - example.first_anchor
        fields.append(
            (
                positions - 1,
                example.tokens[block.clamp(max=length)],
                example.label_ids[labelled],
                example.label_probabilities[labelled],
                block[:, :-1] < length,
            )
        )
    return Batch(taps.flatten(2), *map(torch.cat, zip(*fields, strict=True)))


def anchor_groups(examples: Sequence[Example], seed: int) -> Iterator[tuple[Example, Tensor]]:
    """Endless. Each pass deals every text's anchors into groups, and shuffles the groups."""
    rng = random.Random(seed)
    while True:
        groups = []
        for example in examples:
            positions = list(range(example.first_anchor, len(example.taps)))
            rng.shuffle(positions)
            count = max(1, round(len(positions) / ANCHORS_PER_TEXT))
            dealt = torch.tensor(positions)[torch.arange(count * ANCHORS_PER_TEXT) % len(positions)]
            groups += [(example, group) for group in dealt.split(ANCHORS_PER_TEXT)]
        rng.shuffle(groups)
        yield from groups
