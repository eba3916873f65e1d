"""Shadow mode. It stands where `Asker` does, proposes nothing and waits for nothing."""

from collections.abc import Sequence

import numpy as np

from ...client import ServerInfo
from ..connection import Outages
from ..shadow.scoring import Shadow
from .requests import Request


class Shadower:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow, self.tally, self.outages = shadow, shadow.tally, Outages()

    def poll(self) -> ServerInfo | None:
        return self._shadow.info

    def begin(self, request: Request) -> None:
        self._shadow.begin(request.id, request.tokens)

    def prefilled(self, request: Request, taps: np.ndarray, position: int) -> None:
        self._shadow.observe([request.step(taps, position)], [request.temperature])

    def draft(self, batch: Sequence[Request], most: int) -> tuple[list[Sequence[int]], int]:
        return [()] * len(batch), 0

    def flush(self) -> None:
        """Nothing is held back."""

    def decoded(self, passed: Sequence[tuple[Request, np.ndarray | None, list[int]]], width: int) -> None:
        """A step for each token. A pass adds several where exllamav3's own hybrid drafts hold."""
        steps, temperatures = [], []
        for request, taps, added in passed:
            for row, token in enumerate(added):
                position = len(request.tokens) - len(added) + row
                is_last = request.job.is_finished and row == len(added) - 1  # `finish` brings that token
                anchor = None if is_last else token
                if taps is None:
                    steps.append(request.step(None, position, anchor))
                else:
                    steps.append(request.step(taps[row : row + 1], position - 1, anchor))
                temperatures.append(request.temperature)
        self._shadow.observe(steps, temperatures)

    def finish(self, request: Request) -> None:
        last = (len(request.tokens) - 1, request.tokens[-1]) if request.job.is_finished else None
        self._shadow.finish(request.id, request.ending, last)

    def close(self) -> None:
        self._shadow.close()
