"""Picks each Triton product's plan, by repeating the calls that real steps made."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.triton.plans import Plan, Plans, watching_plans
from .store import Verdict, log
from .tuner import Tuner, first_line

_MARGIN = 0.03

Call = Callable[[], Tensor]


class Case:
    """The products of one shape, at one class of row counts. A round runs them all, so a race does too."""

    def __init__(self) -> None:
        self.calls: dict[Plans, Call] = {}
        self.rows = 0

    @property
    def key(self) -> str:
        return f"{next(iter(self.calls)).shape}; {self.rows} rows"

    @property
    def candidates(self) -> dict[str, Plan]:
        """The last resort is the plan for few rows, which the self-check compares with the reference."""
        plans = next(iter(self.calls))
        return {str(plan): plan for plan in (*plans.candidates[self.rows], plans.plainest)}

    def adopt(self, plan: Plan) -> None:
        for plans in self.calls:
            plans.chosen[self.rows] = plan

    def contest(self, tuner: Tuner) -> Verdict:
        plans, call = next(iter(self.calls.items()))
        self.adopt(plans.plainest)
        expected = call()
        sound = [plan for plan in plans.candidates[self.rows] if self._gives(expected, plan, call)]
        del expected
        sound = sound or [plans.plainest]
        if sound[0] != plans.candidates[self.rows][0]:  # a failed race must not bring the default back
            tuner.store.save(self.key, Verdict(str(sound[0]), {}))
        return tuner.race({str(plan): partial(self._run, plan) for plan in sound}, _MARGIN)

    def _gives(self, expected: Tensor, plan: Plan, call: Call) -> bool:
        self.adopt(plan)
        try:
            result = call()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's errors have no common base
            log.warning("tuning drops %s for %s (%s)", plan, self.key, first_line(error))
            return False
        if not (same := torch.equal(result.view(torch.int32), expected.view(torch.int32))):
            log.warning("tuning drops %s for %s, since its bits differ on this card", plan, self.key)
        result.fill_(torch.nan)  # the next result gets this memory, and must not find the answer in it
        return same

    def _run(self, plan: Plan) -> None:
        self.adopt(plan)
        for call in self.calls.values():
            call()


class Survey:
    """Collects cases from the products that it wraps. Each keeps a product's first call."""

    def __init__(self) -> None:
        self._cases: dict[tuple[int, str], Case] = defaultdict(Case)

    def watch(self, product: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with watching_plans() as asked:
                result = product(*args)
            for plans, rows in asked if isinstance(result, Tensor) else ():
                case = self._cases[rows, plans.shape]
                if plans not in case.calls:
                    # Copies, because work that an op did ahead for an input serves only one call.
                    case.rows, case.calls[plans] = rows, partial(product, *map(torch.clone, args))
            return result

        return run

    @property
    def cases(self) -> list[Case]:
        """The fewest rows first, since the budget may run out and single requests gain the most."""
        return [self._cases[key] for key in sorted(self._cases, key=lambda key: key[0])]


def tune_cases(cases: list[Case], tuner: Tuner, track: Callable[[list[Case]], Iterable[Case]] = iter) -> None:
    """`track` is given the cases that have to be measured, and may show its progress through them."""

    def settle(case: Case) -> None:
        candidates = case.candidates
        case.adopt(candidates[tuner.decide(case.key, candidates, partial(case.contest, tuner))])

    new = [case for case in cases if tuner.seconds_left > 0 and not tuner.knows(case.key, case.candidates)]
    for case in cases:
        if case not in new:
            settle(case)
    if new:
        log.info("tuning %d launches on this card, for about %.0f s at most", len(new), tuner.seconds_left)
        for case in track(new):
            settle(case)
        if left := sum(case.key in tuner.unanswered for case in new):
            log.info("%d launches keep their defaults until the next start or `dspark tune`", left)
