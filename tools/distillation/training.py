"""The loss, the optimisers and the loop."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from .examples import Batch, Example, anchor_groups, make_batch
from .student import Student

TEXTS_PER_STEP = 16
_LEARNING_RATE = 4e-3
_WARM_UP = 0.02
# Early rows earn most of the accepted length, so most steps run a short block, which costs less.
_SHORT_DEPTH, _SHORT_SHARE = 3, 0.75


def block_loss(student: Student, batch: Batch) -> tuple[Tensor, Tensor]:
    """The loss, and how many drafts of each anchor would be accepted."""
    logits, confidence = student.forward(batch)
    logits = logits.float()
    losses = logits.logsumexp(2) - (logits.gather(2, batch.label_ids) * batch.label_probabilities).sum(2)
    truth = student.draft_ids(batch.tokens[:, 1:])
    truth_is_best = logits.gather(2, truth.clamp(min=0)[..., None])[..., 0] >= logits.amax(2)
    right = (truth_is_best & (truth >= 0) & batch.known).float()
    accepted = right.cumprod(1)
    reached = pad(accepted[:, :-1], (1, 0), value=1.0) * batch.known
    # A row matters only when the drafts before it are accepted; the rest still teach a little.
    decay = 0.7 ** torch.arange(right.shape[1], device=right.device)
    weights = 0.5 * reached + 0.5 * decay * batch.known
    doubt = binary_cross_entropy_with_logits(confidence, right, reduction="none")
    return (weights * losses + reached * doubt).sum(1).mean(), accepted.sum(1)


def train(
    student: Student, examples: Sequence[Example], steps: int, seed: int, compiled: bool
) -> Iterator[float]:
    """Yields each step's mean number of accepted drafts."""
    config, optimisers = student.config, _optimisers(student)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            o, lambda step: min((step + 1) / (_WARM_UP * steps), 1, 1.5 * (1 - step / steps))
        )
        for o in optimisers
    ]
    loss_of = torch.compile(block_loss, dynamic=False) if compiled else block_loss
    groups = anchor_groups(examples, seed)
    for step in range(steps):
        depth = min(_SHORT_DEPTH, config.block_size) if step < _SHORT_SHARE * steps else config.block_size
        loss, accepted = loss_of(student, _next_batch(groups, student, depth))
        if not loss.isfinite():
            raise ValueError(f"training diverged at step {step}: the loss is {loss.item()}")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters.values(), 5.0)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        yield accepted.mean().item()


@torch.no_grad()
def accepted_per_anchor(student: Student, examples: Sequence[Example]) -> float:
    """Over all anchors alike. Live rounds start where a draft failed, so they accept somewhat fewer."""
    groups = anchor_groups(examples, seed=0)
    batches = (
        _next_batch(groups, student, student.config.block_size)
        for _ in range(0, 4 * len(examples), TEXTS_PER_STEP)
    )
    return torch.cat([block_loss(student, batch)[1] for batch in batches]).mean().item()


def _next_batch(groups: Iterator[tuple[Example, Tensor]], student: Student, depth: int) -> Batch:
    examples, anchors = zip(*islice(groups, TEXTS_PER_STEP), strict=True)
    batch = make_batch(examples, anchors, student.config.window, depth)
    return Batch(*(field.to(student.device) for field in batch))


def _optimisers(student: Student) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices, where it needs far fewer steps than Adam, and Adam for the rest."""
    matrices, tables, rest = [], [], []
    for name, parameter in student.parameters.items():
        if name in student.tables:
            tables.append(parameter)
        elif parameter.ndim == 2 and not name.endswith(("_fn", "gate.weight", "head.proj.weight")):
            matrices.append(parameter)
        else:
            rest.append(parameter)
    adam_groups = [
        {"params": tables, "weight_decay": 0.3},
        {"params": [p for p in rest if p.ndim == 2], "lr": _LEARNING_RATE / 5},
        {"params": [p for p in rest if p.ndim == 1], "lr": 2 * _LEARNING_RATE},
    ]
    return [
        torch.optim.Muon(matrices, _LEARNING_RATE, weight_decay=0.15, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(adam_groups, _LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]
