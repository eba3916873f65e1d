"""Each product of the synthetic drafters, as the model builds it, beside another library's."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....drafter.checkpoint.weights import Weights
from ....drafter.checks.synthetic import named_weights
from ....drafter.families.recognition import build_model
from ....drafter.loading import backend_and_dtype
from ....drafter.model.parts import LoadedParts, Parts, Product, WrappedParts
from ....exl3.capture import capturer_for
from ....exl3.formats import Exl3Matrix, Matrix
from ....exl3.interface import Backend, Expert
from ....fused.ops import REFERENCE_OPS
from ..clock import take_turns
from .drafters import our_backend, use_device
from .plan import Form, Row, SkippedError

_DENSE_EXPERTS = 8  # that take turns at standing for a bank's: all of V4.1's would take 9 GB
_SWEEP_BYTES = 256 << 20  # several times any card's L2 cache

Work = Callable[[], Any]
Pick = Callable[[Parts], Product]


@dataclass(frozen=True)
class _Shape:
    """What a back end was asked to build. A bank's matrices are those of one routed expert."""

    matrices: Sequence[Matrix]
    groups: int = 1
    experts: int = 0
    wide_sums: bool = False
    nbytes = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        raise TypeError("a shape can't multiply")

    @property
    def sizes(self) -> tuple[int, int]:
        """A linear's inputs and outputs, or those of an expert's gate and up together."""
        side_by_side = self.matrices[:2] if self.experts else self.matrices
        return self.matrices[0].in_features * self.groups, sum(each.out_features for each in side_by_side)

    @property
    def format(self) -> str:
        first = self.matrices[0]
        if isinstance(first, Exl3Matrix):
            return f"EXL3 {first.bits:g}-bit"
        return type(first).__name__.removesuffix("Matrix").upper().replace("DENSE", "bf16")


class _ShapeBackend:
    name = "shapes"

    def linear(self, matrices: Sequence[Matrix], *, wide_sums: bool = False) -> _Shape:
        return _Shape(matrices, wide_sums=wide_sums)

    def grouped_linear(self, matrices: Sequence[Matrix]) -> _Shape:
        return _Shape(matrices, groups=len(matrices))

    def expert_bank(self, routed: Iterable[Expert], shared: Expert, swiglu_limit: float) -> _Shape:
        experts = list(routed)
        return _Shape(experts[0], experts=len(experts))


# Given a product's shape and how to build it on a back end: from its arguments to the work, or None.
Rival = Callable[[_Shape, Callable[[Backend], Product]], Callable[..., Work] | None]


def beside_cublas(device_name: str, form: Form) -> Iterator[Row]:
    device = use_device(device_name)
    name = "cuBLAS bf16" if device.type == "cuda" else "torch float32"
    return compare(device, form, name, lambda shape, build: _dense(shape, device))


def beside_exllamav3(device_name: str, form: Form) -> Iterator[Row]:
    device = use_device(device_name)
    if device.type != "cuda" or not find_spec("exllamav3"):
        raise SkippedError("it needs a card, and exllamav3 installed")
    from ....exl3.backends.exllamav3 import Exllamav3Backend, extension_is_built
    from ...machine import package_versions

    name = f"exllamav3 {package_versions()['exllamav3']}"
    if not extension_is_built():
        raise SkippedError(f"{name} has no built extension that we can use")
    return compare(device, form, name, partial(on_backend, Exllamav3Backend(device, torch.bfloat16)))


def on_backend(backend: Backend, shape: _Shape, build: Callable[[Backend], Product]) -> Any:
    """None for the products that the exllamav3 back end would hand back to our kernels."""
    if shape.wide_sums or shape.groups > 1 or not isinstance(shape.matrices[0], Exl3Matrix):
        return None
    return partial(partial, build(backend))


def compare(device: torch.device, form: Form, rival_name: str, rival: Rival) -> Iterator[Row]:
    backend, dtype = backend_and_dtype(device, None, our_backend(device))
    # Reading it evicts the weights, as the rest of a round would, and gives the host time to queue the graph.
    sweep = torch.zeros(_SWEEP_BYTES // 4 if device.type == "cuda" else 1, device=device)
    capture = capturer_for(device)

    def built(weights: Weights, pick: Pick, chosen: Backend) -> Product:
        return pick(LoadedParts(weights, chosen, REFERENCE_OPS, device, dtype))

    for weights_name in form.drafters.values():
        weights = named_weights(weights_name)
        for name, (shape, pick, uses) in _products(weights_name).items():
            build = partial(built, weights, pick)
            if (theirs := rival(shape, build)) is None:
                continue
            ours = build(backend)
            for batch in form.few_batch_sizes:
                rows = batch * weights.config.block_size
                args = _arguments(shape, rows, getattr(weights.config, "top_k", 0), device, dtype)
                works: list[Work] = [partial(ours, *args), theirs(*args)]
                # The last pair lives until this one is captured, since a pool ends with its last graph.
                replays = [capture(work) for work in works]
                times = take_turns(replays, device, form.seconds / 10, lambda _: sweep.sum())
                our_us, their_us = (1e3 * np.median(times, axis=1)).tolist()
                yield {
                    "weights": weights_name,
                    "product": name,
                    "copies": uses,
                    "format": shape.format,
                    "in_features": shape.sizes[0],
                    "out_features": shape.sizes[1],
                    "rows": rows,
                    "samples": times.shape[1],
                    "ours_us": our_us,
                    "rival": rival_name,
                    "rival_us": their_us,
                }


def _products(weights_name: str) -> dict[str, tuple[_Shape, Pick, int]]:
    """By name, less the stage's number: the shape, how to get it from parts, and how many there are."""
    outlines, uses = named_weights(weights_name, meta=True), Counter[str]()
    found: dict[str, tuple[_Shape, Pick]] = {}

    def note(name: str, part: Product, pick: Pick) -> Product:
        if isinstance(part, _Shape):
            name = re.sub(r"\w+\.\d+\.(self_)?", "", name)
            found.setdefault(name, (part, pick))
            uses[name] += 1
        return part

    parts = LoadedParts(outlines, _ShapeBackend(), REFERENCE_OPS, torch.device("meta"), torch.bfloat16)
    build_model(outlines.config, WrappedParts(parts, note), "none")
    return {name: (*each, uses[name]) for name, each in found.items()}


def _arguments(
    shape: _Shape, rows: int, top_k: int, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    args = [torch.randn(rows, shape.sizes[0], generator=generator).to(dtype)]
    if shape.experts:
        chosen = torch.rand(rows, shape.experts, generator=generator).argsort()[:, :top_k].contiguous()
        args += [chosen, torch.full(chosen.shape, 1 / top_k)]
    return [tensor.to(device) for tensor in args]


def _dense(shape: _Shape, device: torch.device) -> Callable[..., Work]:
    """Random unquantised weights of the same sizes. A bank gets only its products, with the routing known."""
    inputs, outputs = shape.sizes
    random = partial(
        torch.randn, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32, device=device
    )
    if shape.groups > 1:
        stacked = random(shape.groups, outputs // shape.groups, inputs // shape.groups)
        return lambda x: partial(torch.bmm, x.unflatten(1, (shape.groups, -1)).transpose(0, 1), stacked.mT)
    if not shape.experts:
        weight = random(outputs, inputs)
        return lambda x: partial(torch.mm, x, weight.T)
    experts = [(random(outputs, inputs), random(inputs, outputs // 2)) for _ in range(_DENSE_EXPERTS)]

    def bind(x: Tensor, chosen: Tensor, weights: Tensor) -> Work:
        counts = [len(x), *Counter(chosen.flatten().tolist()).values()]  # the shared expert comes first
        inner = random(len(x), outputs // 2)
        pairs = [
            pair
            for count, (up, down) in zip(counts, cycle(experts))
            for pair in ((x[:count], up.T), (inner[:count], down.T))
        ]
        return lambda: [torch.mm(*pair) for pair in pairs]

    return bind
