"""Answers each question from the cache, or by a race while the time budget lasts."""

import time
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial

import torch

from .race import Clock, Work, race, time_on_card
from .store import Store, Verdict, describe_machine, log

DEFAULT_SECONDS = 30.0


class Tuner:
    """`seconds` counts only the time spent on races, compiling included. One that has begun is finished."""

    def __init__(
        self,
        open_store: Callable[[], Store],
        clock: Clock,
        seconds: float,
        *,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._open_store, self._clock, self._now = open_store, clock, now
        self.seconds_left = seconds
        self.unanswered: set[str] = set()
        self.failure: str | None = None

    @cached_property
    def store(self) -> Store:
        return self._open_store()

    def race(self, contenders: Mapping[str, Work], margin: float) -> Verdict:
        return race(contenders, self._clock, margin)

    def knows(self, key: str, answers: Collection[str]) -> bool:
        return self.store.winner(key) in answers

    def decide(self, key: str, answers: Collection[str], contest: Callable[[], Verdict]) -> str:
        """One of `answers`. The first is the default, which stands without time or after a failure."""
        default = next(iter(answers))
        if not self.knows(key, answers) and self.seconds_left > 0:
            started = self._now()
            try:
                self.store.save(key, contest())
            except Exception as error:  # the defaults need no tuning, so nothing here may stop a start
                self.failure, self.seconds_left = f"tuning stopped at {key} ({first_line(error)})", 0
                log.warning("%s", self.failure)
                # A fault can end the process's use of the card. The next start must not repeat it.
                if not isinstance(error, torch.OutOfMemoryError) and not self.knows(key, answers):
                    self.store.save(key, Verdict(default, {}))
            self.seconds_left -= self._now() - started
        winner = self.store.winner(key)
        if winner is not None and winner in answers:
            return winner
        self.unanswered.add(key)
        return default


def tuner_for(device: torch.device, seconds: float = 0, *, afresh: bool = False) -> Tuner | None:
    """Only a card is tuned. With no `seconds`, earlier choices apply and no new one is made."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise ValueError(f"the time for tuning must be 0 or more seconds, not {seconds!r}")
    if device.type != "cuda":
        return None
    return Tuner(
        lambda: Store(describe_machine(device), afresh=afresh), partial(time_on_card, device), seconds
    )


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
