"""A tuner whose times come from a script, and whose file lies in a test's own folder."""

import numpy as np
import torch

from dspark.exl3.tuning import Tuner
from dspark.exl3.tuning.store import Store

MACHINE = {"card": "NVIDIA GeForce RTX 3090", "driver": "580.1", "triton": "3.9.0", "kernels": "0123"}


class ScriptedClock:
    """`cost(work)` gives a work's microseconds. Every race takes a second of the budget."""

    def __init__(self, cost, noise=0.0):
        self._cost, self._noise, self._random = cost, noise, np.random.default_rng(0)
        self.races = 0

    def __call__(self, works, order):
        assert not torch.is_inference_mode_enabled()  # a capture in that mode can break later ones outside it
        self.races += 1
        costs = np.array([self._cost(work) for work in works], float)
        return costs[order] * np.exp(self._random.normal(0, self._noise, len(order)))

    def tuner(self, seconds=1000, machine=MACHINE, afresh=False):
        return Tuner(lambda: Store(machine, afresh=afresh), self, seconds, now=lambda: self.races)
