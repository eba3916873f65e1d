"""The inside of a loaded drafter, for benchmarks and `dspark doctor`. It is no part of the public API."""

from typing import NamedTuple

from torch import Tensor

from ...fused.types import KvFormat
from ..checkpoint.weights import Weights
from ..model.base import Model
from ..model.config import Config
from ..model.parts import LoadedParts
from ..runtime.pool import Pool
from ..runtime.runner import Runner
from ..runtime.storage import Storage


class Probe(NamedTuple):
    weights: Weights
    config: Config  # with the window that was asked for
    kv_format: KvFormat
    parts: LoadedParts
    model: Model
    storage: Storage
    pool: Pool
    last_position: Tensor
    runner: Runner  # each `capture` makes a new one
