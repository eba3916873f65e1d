"""A validated checkpoint that hands out its weights one at a time."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..exl3._matrices import DenseMatrix, Matrix
from ..exl3._reading import read_matrix
from ._config import Compact, V41Config, parse_config
from ._errors import CheckpointError
from ._folders import ModelFolder
from ._layout import DRAFT_TO_TARGET, EMBEDDING, is_drafter_tensor, v41_layout
from ._tensor_files import StoredTensor, list_tensors, raw_bytes

_TOP_TOKENS = "markov_top_tokens.json"
_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Weights(Protocol):
    """A source of a drafter's weights, on the CPU, under the layout's names. Any may be read again."""

    config: V41Config
    on_read: Callable[[int], None]  # told each weight's bytes, the first time it is read

    @property
    def nbytes(self) -> int: ...

    def matrix_nbytes(self, name: str) -> int: ...

    def tensor(self, name: str) -> Tensor: ...

    def matrix(self, name: str) -> Matrix: ...

    def target_ids(self) -> Tensor | None:
        """Each draft id's target id, if the vocabulary is pruned."""

    def frequent_tokens(self) -> list[int]:
        """The tokens whose Markov rows are worth caching, most useful first."""

    def identity(self) -> str: ...


class _Lookup(Mapping[str, Tensor]):
    """Stored tensors as a mapping that fetches on access, and notes what was asked for."""

    def __init__(self, stored: dict[str, StoredTensor], fetch: Callable[[StoredTensor], Tensor]) -> None:
        self._stored, self._fetch = stored, fetch
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.used.add(name)
        return self._fetch(self._stored[name])

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class Checkpoint:
    """Opening one checks every name, dtype, shape and length from the headers, before any weight is read."""

    def __init__(self, location: str | Path) -> None:
        self.folder = ModelFolder(location)
        self.document = self.folder.read_json("config.json")
        if self.document is None:
            raise CheckpointError(f"{location} has no config.json")
        self.config = parse_config(self.document)
        self.layout = v41_layout(self.config)
        self.on_read: Callable[[int], None] = lambda nbytes: None

        found = list_tensors(self.folder.shards_holding(is_drafter_tensor), is_drafter_tensor)
        self._stored = {name: tensor for name, tensor in found.items() if name not in self.layout.ignored}
        self.borrows_embedding = self.config.compact is not None and EMBEDDING not in self._stored
        if self.config.compact and self.borrows_embedding:
            self._stored[EMBEDDING] = target_embedding(self.config.compact)
        self._digests: dict[str, bytes] = {}
        self._tensors = _Lookup(self._stored, self._read)
        self._check_headers()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._stored.values())

    def matrix_nbytes(self, name: str) -> int:
        return self._matrix(_Lookup(self._stored, StoredTensor.outline), name).nbytes

    def tensor(self, name: str) -> Tensor:
        return _require_finite(name, self._tensors[name])

    def matrix(self, name: str) -> Matrix:
        matrix = self._matrix(self._tensors, name)
        if isinstance(matrix, DenseMatrix):
            _require_finite(f"{name}.weight", matrix.weight)
        return matrix

    def target_ids(self) -> Tensor | None:
        if not self.config.compact:
            return None
        ids = self._tensors[DRAFT_TO_TARGET] + torch.arange(self.config.draft_vocab_size)
        # Ascending order makes the lowest draft id of a tie the lowest target id too.
        if ids[0] < 0 or ids[-1] >= self.config.vocab_size or (ids[1:] <= ids[:-1]).any():
            raise CheckpointError(f"{DRAFT_TO_TARGET} must map to ascending ids within the vocabulary")
        return ids

    def frequent_tokens(self) -> list[int]:
        tokens = self.folder.read_json(_TOP_TOKENS)
        if tokens is None:
            raise CheckpointError(
                f"the Markov row cache needs {_TOP_TOKENS}, and {self.folder.name} has none"
            )
        if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
            raise CheckpointError(f"{_TOP_TOKENS} must be a flat array of token ids")
        return [token for token in dict.fromkeys(tokens) if 0 <= token < self.config.vocab_size]

    def identity(self) -> str:
        """SHA-256 over every tensor's name, dtype, shape and bytes. Sharding and location don't count."""
        combined = hashlib.sha256()
        for name, stored in sorted(self._stored.items()):
            if name not in self._digests:
                self._digests[name] = hashlib.sha256(raw_bytes(stored.read())).digest()
            combined.update(f"{name} {stored.dtype} {stored.shape}\n".encode() + self._digests[name])
        return combined.hexdigest()

    def _read(self, stored: StoredTensor) -> Tensor:
        tensor = stored.read()
        name = EMBEDDING if stored is self._stored[EMBEDDING] else stored.name
        if name not in self._digests:
            self._digests[name] = hashlib.sha256(raw_bytes(tensor)).digest()
            self.on_read(stored.nbytes)
        return tensor

    def _matrix(self, tensors: Mapping[str, Tensor], name: str) -> Matrix:
        try:
            return read_matrix(tensors, name, *self.layout.linears[name])
        except ValueError as error:
            raise CheckpointError(str(error)) from None

    def _check_headers(self) -> None:
        if not any(name.startswith("mtp.") for name in self._stored):
            raise CheckpointError(f"{self.folder.name} holds no drafter: it has no mtp.* tensors")
        outlines = _Lookup(self._stored, StoredTensor.outline)
        for name, shape in self.layout.tensors.items():
            _require(outlines, name, _FLOAT_DTYPES, shape)
        if self.config.compact:
            _require(outlines, DRAFT_TO_TARGET, (torch.int64,), (self.config.draft_vocab_size,))
        for name in self.layout.linears:
            self._matrix(outlines, name)
        # EXL3 allows a bias, but no linear of this family has one.
        biases = {f"{name}.bias" for name in self.layout.linears} - self.layout.tensors.keys()
        if unexpected := sorted(self._stored.keys() - (outlines.used - biases)):
            more = f" (and {len(unexpected) - 1} more)" if len(unexpected) > 1 else ""
            raise CheckpointError(f"{unexpected[0]} is unexpected{more}: config.json has no place for it")


def target_embedding(compact: Compact) -> StoredTensor:
    wanted = compact.embedding_tensor.__eq__
    try:
        found = list_tensors(ModelFolder(compact.target).shards_holding(wanted), wanted)
        if not found:
            raise CheckpointError(f"{compact.embedding_tensor} is missing from {compact.target}")
    except CheckpointError as error:
        raise CheckpointError(f"this drafter takes its embedding from its target, but {error}") from None
    return found[compact.embedding_tensor]


def _require(
    tensors: Mapping[str, Tensor], name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]
) -> None:
    if name not in tensors:
        raise CheckpointError(f"{name} is missing")
    tensor = tensors[name]
    if tensor.dtype not in dtypes:
        raise CheckpointError(f"{name} is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if tensor.shape != shape:
        raise CheckpointError(f"{name} has shape {list(tensor.shape)}; config.json gives {list(shape)}")


def _require_finite(name: str, tensor: Tensor) -> Tensor:
    # The extremes show any NaN or infinity without a temporary the size of the embedding.
    if not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise CheckpointError(f"{name} holds NaN or infinity")
    return tensor
