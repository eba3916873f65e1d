"""The back end behind `auto`: exllamav3's kernels for the products that they run faster on this card."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from ...formats import Exl3Matrix, Matrix
from ...interface import Backend, Expert, ExpertBank, Linear
from ...tuning import Tuner
from ...tuning.store import Verdict
from .backend import Exllamav3Backend, drain
from .extension import installed_version, log
from .probe import WrongResult, require_close, trial_inputs

_ROWS = (6, 24, 96)  # about those of 1, 4 and 16 requests
_MARGIN = 0.1  # it must be worth the loss of batch invariance, and ours is timed untuned and unfused
_SAMPLE_EXPERTS = 32  # about as many as a batch uses. A whole bank might not fit twice


class MeasuredBackend:
    """The two keep their weights in different orders, so one serves a product at every row count."""

    def __init__(self, theirs: Exllamav3Backend, device: torch.device, tuner: Tuner) -> None:
        self._theirs, self._ours, self._device, self._tuner = theirs, theirs.triton, device, tuner
        self._taken: set[str] = set()
        self.name = self._ours.name  # until a product goes to exllamav3

    def linear(self, matrices: Sequence[Matrix], *, wide_sums: bool = False) -> Linear:
        if wide_sums or self._theirs.objection(matrices):
            return self._ours.linear(matrices, wide_sums=wide_sums)
        inputs = partial(trial_inputs, width=matrices[0].in_features, experts=1)
        faster = self._faster(
            "linear", matrices, lambda each: each.linear(matrices), lambda rows: inputs(rows)[:1]
        )
        return faster.linear(matrices)

    def grouped_linear(self, matrices: Sequence[Matrix]) -> Linear:
        return self._ours.grouped_linear(matrices)

    def expert_bank(self, routed: Iterable[Expert], shared: Expert, swiglu_limit: float) -> ExpertBank:
        remaining = iter(routed)
        sample = deque(islice(remaining, _SAMPLE_EXPERTS))
        faster: Backend = self._ours
        if sample and not self._theirs.bank_objection(sample, shared, swiglu_limit):
            faster = self._faster(
                "experts",
                [*sample[0], *shared],
                lambda each: each.expert_bank(sample, shared, swiglu_limit),
                partial(trial_inputs, width=shared.gate.in_features, experts=len(sample)),
            )
        return faster.expert_bank(chain(drain(sample), remaining), shared, swiglu_limit)

    def _faster(
        self,
        kind: str,
        matrices: Sequence[Matrix],
        build: Callable[[Backend], Any],
        inputs: Callable[[int], Sequence[torch.Tensor]],
    ) -> Backend:
        sizes = (
            f"{each.in_features}x{each.out_features} {each.codebook} {each.bits:g}-bit"
            for each in matrices
            if isinstance(each, Exl3Matrix)
        )
        shape = f"{kind}: {', '.join(sizes)}"
        backends: dict[str, Backend] = {each.name: each for each in (self._ours, self._theirs)}
        contest = partial(self._contest, backends, build, inputs)
        winner = backends[
            self._tuner.decide(f"{shape}; or exllamav3 {installed_version()}", backends, contest)
        ]
        if winner is self._theirs and shape not in self._taken:
            self._taken.add(shape)
            self.name = winner.name
            log.warning(
                "exllamav3 measured faster for %s, so drafts may depend on a request's batch mates; "
                "--exl3-backend triton keeps them repeatable",
                shape,
            )
        return winner

    def _contest(
        self,
        backends: dict[str, Backend],
        build: Callable[[Backend], Any],
        inputs: Callable[[int], Sequence[torch.Tensor]],
    ) -> Verdict:
        """exllamav3 must clearly win for one request, and not clearly lose for more."""
        ours, theirs = backends
        products = {name: build(backend) for name, backend in backends.items()}
        trials = [[tensor.to(self._device) for tensor in inputs(rows)] for rows in _ROWS]
        try:
            for args in trials:
                require_close(products[theirs](*args), products[ours](*args))
        except WrongResult as error:
            log.warning("exllamav3 is passed over for a product: %s", error)
            return Verdict(ours, {})

        def race(args: list[torch.Tensor], *order: str) -> Verdict:
            return self._tuner.race({name: partial(products[name], *args) for name in order}, _MARGIN)

        verdict = race(trials[0], ours, theirs)
        if verdict.winner == theirs and any(race(args, theirs, ours).winner == ours for args in trials[1:]):
            return verdict._replace(winner=ours)
        return verdict
