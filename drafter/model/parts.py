"""What a model is built from: ops, tensors and products, asked for by name."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ...exl3.formats import DenseMatrix, Matrix, split_outputs
from ...exl3.interface import Backend, Expert, ExpertBank, Linear
from ...fused.ops import OP_NAMES, Ops
from ...fused.types import MarkovHead, MarkovWeights
from ..checkpoint.weights import Weights
from .layout import DRAFT_TO_TARGET, EXPERT_MATRICES, MARKOV_HEAD, slice_names

_Part = TypeVar("_Part", bound=Tensor | Linear | ExpertBank | MarkovHead)
Product = Callable[..., Tensor]


class Parts(Protocol):
    """Serving, training, profiling and the self-check each supply their own, to one and the same model."""

    ops: Ops
    device: torch.device
    dtype: torch.dtype

    def tensor(self, name: str) -> Tensor:
        """A small weight, in fp32."""

    def table(self, name: str) -> Tensor:
        """A weight whose rows are looked up, in its stored dtype."""

    def embedding(self) -> Tensor:
        """The tokens' embedding, on any device."""

    def linear(self, *names: str, wide_sums: bool = False) -> Product: ...

    def grouped_linear(self, name: str, groups: int) -> Product: ...

    def expert_bank(self, prefix: str) -> Product: ...

    def markov_head(self) -> Callable[..., None]: ...

    def markov_bias(self) -> Product: ...

    def target_ids(self) -> Tensor | None: ...


class LoadedParts:
    """Weights made resident on a device by a back end. A part asked for twice is built once."""

    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        markov_cache_bytes: int = 0,
    ) -> None:
        self.ops, self.device, self.dtype = ops, device, dtype
        self._weights, self._backend = weights, backend
        cached_rows = markov_cache_bytes // (weights.config.draft_vocab_size * dtype.itemsize)
        self._cached_tokens = weights.frequent_tokens()[:cached_rows] if cached_rows else []
        self.built: dict[str, Any] = {}

    def tensor(self, name: str) -> Tensor:
        return self._once(name, lambda: self._weights.tensor(name).to(self.device, torch.float32))

    def table(self, name: str) -> Tensor:
        return self._once(name, lambda: self._weights.tensor(name).to(self.device))

    def embedding(self) -> Tensor:
        """It stays on the host: a round needs only a row for each request."""
        name = self._weights.layout.embedding
        return self._once(name, lambda: self._weights.tensor(name))

    def linear(self, *names: str, wide_sums: bool = False) -> Linear:
        return self._once(
            " + ".join(names),
            lambda: self._backend.linear([self._weights.matrix(name) for name in names], wide_sums=wide_sums),
        )

    def grouped_linear(self, name: str, groups: int) -> Linear:
        return self._once(
            name, lambda: self._backend.grouped_linear(read_groups(self._weights, name, groups))
        )

    def expert_bank(self, prefix: str) -> ExpertBank:
        routed, shared, swiglu_limit = self._weights.layout.banks[prefix]
        return self._once(
            f"{prefix}.experts",
            lambda: self._backend.expert_bank(
                (read_expert(self._weights, name) for name in routed),
                read_expert(self._weights, shared),
                swiglu_limit,
            ),
        )

    def markov_head(self) -> MarkovHead:
        def build() -> MarkovHead:
            weights = replace(read_markov(self._weights), cached_tokens=self._cached_tokens)
            return self.ops.markov_head(weights, self._backend, self.device, self.dtype)

        return self._once(MARKOV_HEAD, build)

    def markov_bias(self) -> Product:
        return self.markov_head().bias

    def target_ids(self) -> Tensor | None:
        ids = self._weights.target_ids()
        return None if ids is None else self._once(DRAFT_TO_TARGET, lambda: ids.to(self.device))

    def memory_table(self) -> dict[str, int]:
        table: Counter[str] = Counter()
        for name, part in self.built.items():
            table[self._weights.layout.component_of(name)] += part.nbytes
            table["markov cache"] += getattr(part, "cache_nbytes", 0)
        if self.device.type != "cpu":
            table["embedding"] = 0
        return dict(table.most_common())

    def _once(self, name: str, build: Callable[[], _Part]) -> _Part:
        if name not in self.built:
            self.built[name] = build()
        return self.built[name]


def read_groups(weights: Weights, name: str, groups: int) -> list[Matrix]:
    if name in weights.layout.linears:
        return split_outputs(weights.matrix(name), groups)
    return [weights.matrix(part) for part in slice_names(name, groups)]


def read_expert(weights: Weights, name: str) -> Expert:
    return Expert(*(weights.matrix(f"{name}.{matrix}") for matrix in EXPERT_MATRICES))


def read_markov(weights: Weights) -> MarkovWeights:
    config, names, target_ids = weights.config, weights.layout.markov, weights.target_ids()
    assert names
    embedding = weights.tensor(names.embedding)
    if target_ids is not None and len(embedding) < config.vocab_size:  # the other tokens bias nothing
        everything = embedding.new_zeros(config.vocab_size, embedding.shape[1])
        embedding = everything.index_copy_(0, target_ids, embedding)
    confidence = embedding.new_zeros(config.hidden_size + config.markov_rank, dtype=torch.float32)
    if names.confidence:
        [stored] = _linear_or_tensor(weights, names.confidence).dequantize()
        confidence[: len(stored)] = stored  # a head that doesn't read the Markov embedding is shorter
    bias = weights.tensor(names.confidence_bias) if names.confidence_bias else None
    return MarkovWeights(
        embedding, _linear_or_tensor(weights, names.projection), confidence, target_ids, confidence_bias=bias
    )


def _linear_or_tensor(weights: Weights, name: str) -> Matrix:
    return weights.matrix(name) if name in weights.layout.linears else DenseMatrix(weights.tensor(name))


# Given a part's or op's name, the callable, and how to get its twin from other parts.
Wrapper = Callable[[str, Callable[..., Any], Callable[[Parts], Callable[..., Any]]], Callable[..., Any]]


class WrappedParts:
    """The same resident weights, with every op and product passed through `wrap` to time or check it."""

    def __init__(self, inner: Parts, wrap: Wrapper) -> None:
        self._inner, self._wrap = inner, wrap
        self.device, self.dtype = inner.device, inner.dtype
        self.tensor, self.table, self.target_ids = inner.tensor, inner.table, inner.target_ids
        self.embedding = inner.embedding
        self.ops = inner.ops.replacing(**{name: self._op(name) for name in OP_NAMES if name != "markov_head"})

    def linear(self, *names: str, wide_sums: bool = False) -> Product:
        return self._part(" + ".join(names), lambda parts: parts.linear(*names, wide_sums=wide_sums))

    def grouped_linear(self, name: str, groups: int) -> Product:
        return self._part(name, lambda parts: parts.grouped_linear(name, groups))

    def expert_bank(self, prefix: str) -> Product:
        return self._part(f"{prefix}.experts", lambda parts: parts.expert_bank(prefix))

    def markov_head(self) -> Callable[..., None]:
        return self._part(MARKOV_HEAD, lambda parts: parts.markov_head())

    def markov_bias(self) -> Product:
        return self._part(f"{MARKOV_HEAD}.bias", lambda parts: parts.markov_bias())

    def _op(self, name: str) -> Callable[..., Any]:
        return self._part(name, lambda parts: getattr(parts.ops, name))

    def _part(self, name: str, pick: Callable[[Parts], Callable[..., Any]]) -> Callable[..., Any]:
        inner = pick(self._inner)
        wrapper = partial(self._wrap(name, inner, pick))
        return update_wrapper(wrapper, inner, assigned=(), updated=())  # so that ops still stage its input
