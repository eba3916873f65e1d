"""A validated checkpoint that hands out its weights one at a time."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...exl3.formats import DenseMatrix, Matrix, is_activation_scale, read_matrix
from ..errors import CheckpointError
from ..families.conventions import CONVENTIONS_KEY, Conventions
from ..families.dense.logits import (
    EMBEDDING_SCALE_KEY,
    GEMMA_VOCABULARY,
    HEAD_DIVISOR_KEY,
    inherited_embedding_scale,
    lacks_embedding_scale,
)
from ..families.keys import Keys
from ..families.quantization import QUANTIZATION_KEY, check_stored, refuse_transforms
from ..families.recognition import family_of, layout_of, needs_target_vocabulary, parse_config
from ..model.config import QUANTIZED_KEY, Config
from ..model.layout import DRAFT_TO_TARGET, KEPT_TOKENS
from .borrowing import Lender
from .folders import ModelFolder
from .target_config import TargetConfig
from .tensor_files import StoredTensor, raw_bytes

_TOP_TOKENS = "markov_top_tokens.json"
_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class _Lookup(Mapping[str, Tensor]):
    """Stored tensors as a mapping that fetches on access, and notes what was asked for."""

    def __init__(self, stored: dict[str, StoredTensor], fetch: Callable[[str], Tensor]) -> None:
        self._stored, self._fetch = stored, fetch
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.used.add(name)
        return self._fetch(name)

    def without(self, name: str) -> "_Lookup":
        rest = _Lookup({key: each for key, each in self._stored.items() if key != name}, self._fetch)
        rest.used = self.used
        return rest

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class Checkpoint:
    """Opening one checks every name, dtype, shape and length from the headers, before any weight is read.

    With `headers_only`, a hub's weights are not downloaded, so nothing but their outlines can be had.
    """

    def __init__(
        self,
        location: str | Path,
        *,
        target: str | Path | None = None,
        block_layout: str | None = None,
        tap_ids: str | None = None,
        ignore_keys: str | Collection[str] | None = None,
        headers_only: bool = False,
    ) -> None:
        names = ignore_keys.split(",") if isinstance(ignore_keys, str) else ignore_keys or ()
        given = Conventions(None, block_layout, tap_ids, tuple(name.strip() for name in names))
        self.folder, self._headers_only = ModelFolder(location, headers_only=headers_only), headers_only
        self.document = self.folder.read_config()
        if not isinstance(self.document, dict):
            raise CheckpointError("config.json must hold a JSON object")
        self._conventions, self._given_target = given.over(Keys(self.document)), target
        self.target = self._conventions.target
        self._lent_keys: dict[str, Any] = {}  # what the target's config had to supply
        if needs_target_vocabulary(self.document):
            with self._taking("vocabulary", "vocab_size"):
                self._lent_keys["vocab_size"] = TargetConfig(self._target_folder).vocab_size
        self.config = self._parse()
        self.on_read: Callable[[int], None] = lambda nbytes: None

        family = family_of(self.config)
        if family.mask_row_file and self.folder.find(family.mask_row_file):
            raise CheckpointError(
                f"{family.mask_row_file} replaces a row of the embedding, and pickles are never loaded"
            )
        self._quantization = Keys(self.document).section(QUANTIZATION_KEY, optional=True)
        self._head_quantization = self._quantization
        refuse_transforms(self._quantization)
        found = self.folder.tensors(lambda name: family.owns_tensor(name) and not is_activation_scale(name))
        found = _renamed(found, self.config.renames)
        self.config = self._parse(found)
        self.layout = layout_of(self.config, found)
        self._stored = {name: tensor for name, tensor in found.items() if name not in self.layout.ignored}
        self._kept_tokens = found.get(KEPT_TOKENS)
        self._digests: dict[str, bytes] = {}
        self._tensors = _Lookup(self._stored, self._read)
        self.borrowed: set[str] = set()  # the layout's names for what came from the target
        self.target = self.target or self.config.target
        checked = self._check_own_headers()
        self._borrow()
        if QUANTIZED_KEY in self._quantization and self._conventions.target and not self.borrowed:
            # Release 0.1 copied a local target's embedding without its scale. That target may be gone.
            self._inherit_scale("gemma" if self.config.vocab_size == GEMMA_VOCABULARY else None)
        self._check_other_headers(checked)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._stored.values())

    def portable_document(self) -> dict[str, Any]:
        """config.json for a copy, which must load from anywhere and without this one's options."""
        target = None if self.target == self.config.target else self.target
        own = {key: value for key, value in self.document.items() if key != CONVENTIONS_KEY}
        if lacks_embedding_scale(self.document, self.config):
            own[EMBEDDING_SCALE_KEY] = 1
        return own | self._lent_keys | replace(self._conventions, target=target).saved()

    def tensor_outline(self, name: str) -> Tensor:
        return self._stored[name].outline()

    def matrix_outline(self, name: str) -> Matrix:
        return self._matrix(_Lookup(self._stored, self.tensor_outline), name)

    def tensor(self, name: str) -> Tensor:
        return _require_finite(name, self._tensors[name])

    def matrix(self, name: str) -> Matrix:
        matrix = self._matrix(self._tensors, name)
        if isinstance(matrix, DenseMatrix):
            _require_finite(f"{name}.weight", matrix.weight)
        return matrix

    def target_ids(self) -> Tensor | None:
        if DRAFT_TO_TARGET not in self._stored:
            return None
        ids = torch.arange(self.config.draft_vocab_size, device="cpu")
        if self._headers_only:
            return ids.to("meta")
        ids += self._tensors[DRAFT_TO_TARGET]
        # Ascending order makes the lowest draft id of a tie the lowest target id too.
        if ids[0] < 0 or ids[-1] >= self.config.vocab_size or (ids[1:] <= ids[:-1]).any():
            raise CheckpointError(f"{DRAFT_TO_TARGET} must map to ascending ids within the vocabulary")
        if self._kept_tokens and not torch.equal(self._kept_tokens.read().flatten().nonzero()[:, 0], ids):
            raise CheckpointError(
                f"{KEPT_TOKENS} marks other tokens than the offsets in {DRAFT_TO_TARGET} give"
            )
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

    def _parse(self, stored: Collection[str] | None = None) -> Config:
        return parse_config(self.document | self._lent_keys, self._conventions, stored)

    def _read(self, name: str) -> Tensor:
        tensor = self._stored[name].read()
        if name not in self._digests:
            self._digests[name] = hashlib.sha256(raw_bytes(tensor)).digest()
            self.on_read(tensor.nbytes)
        return tensor

    def _matrix(self, tensors: _Lookup, name: str) -> Matrix:
        if f"{name}.bias" in self.layout.tensors:  # the model adds it, whatever the format
            tensors = tensors.without(f"{name}.bias")
        try:
            return read_matrix(tensors, name, *self.layout.linears[name])
        except ValueError as error:
            raise CheckpointError(str(error)) from None

    def _check_own_headers(self) -> set[str]:
        """All but the embedding and the head, so that a bad checkpoint costs no download from its target."""
        layout, outlines = self.layout, _Lookup(self._stored, self.tensor_outline)
        tensors = {name: shape for name, shape in layout.tensors.items() if name != layout.embedding}
        if not tensors.keys() & self._stored.keys():
            source = "its index lists" if self.folder.is_indexed else "it has"
            raise CheckpointError(
                f"{self.folder.name} holds no drafter, though its config describes one: {source} none of the "
                f"drafter's tensors, such as {next(iter(tensors))}"
            )
        for name, shape in tensors.items():
            _require(outlines, name, _FLOAT_DTYPES, shape)
        if layout.pruned:
            _require(outlines, DRAFT_TO_TARGET, (torch.int64,), (self.config.draft_vocab_size,))
        for name in layout.linears:
            if name != layout.head:
                self._check_linear(outlines, name)
        return outlines.used

    def _check_other_headers(self, checked: set[str]) -> None:
        layout, outlines = self.layout, _Lookup(self._stored, self.tensor_outline)
        try:
            _require(outlines, layout.embedding, _FLOAT_DTYPES, layout.tensors[layout.embedding])
            self._check_linear(outlines, layout.head)
        except CheckpointError as error:
            lent = f" (is {self.target} the right target?)" if self.borrowed else ""
            raise CheckpointError(f"{error}{lent}") from None
        if unexpected := sorted(self._stored.keys() - checked - outlines.used):
            more = f" (and {len(unexpected) - 1} more)" if len(unexpected) > 1 else ""
            raise CheckpointError(f"{unexpected[0]} is unexpected{more}: config.json has no place for it")

    def _check_linear(self, outlines: _Lookup, name: str) -> None:
        matrix = self._matrix(outlines, name)
        check_stored(
            self._head_quantization if name == self.layout.head else self._quantization, name, matrix
        )
        if getattr(matrix, "bias", None) is not None:
            raise CheckpointError(f"{name}.bias is unexpected: config.json gives this linear no bias")

    def _borrow(self) -> None:
        """Takes what the checkpoint lacks from its target, with the config keys that go with it."""
        layout, config = self.layout, self.config
        needs_head = not any(name.startswith(f"{layout.head}.") for name in self._stored)
        needs = {"embedding": layout.embedding not in self._stored, "head": needs_head}
        what = " and ".join(part for part, needed in needs.items() if needed)
        if not what and self._given_target is None:
            return
        with self._taking(what, layout.embedding if needs["embedding"] else layout.head):
            lender = Lender(self._target_folder, config.vocab_size)
            self._check_lender(lender, self._target_folder.name)
            if needs["embedding"]:
                for coded in ("trellis", "signs"):  # exllamav3's quantised table, which the target's replaces
                    self._stored.pop(layout.embedding.removesuffix("weight") + coded, None)
                self._stored[layout.embedding] = lender.embedding(layout.target_embedding)
                self.borrowed.add(layout.embedding)
                self._inherit_scale(lender.config.stated("model_type"))
            if needs_head:
                head = lender.head(layout.linears[layout.head][0], self.target_ids())
                self._stored |= {f"{layout.head}.{suffix}": part for suffix, part in head.items()}
                self._head_quantization = lender.quantization
                self.borrowed.add(layout.head)
                if divisor := lender.config.stated(HEAD_DIVISOR_KEY):
                    self._lent_keys[HEAD_DIVISOR_KEY] = divisor
            if lender.config.layers and not config.target_layers:
                self._lent_keys["num_target_layers"] = lender.config.layers
            self.config = self._parse(self._stored)
        self.target = self._target_folder.location

    def _inherit_scale(self, target_type: Any) -> None:
        if scale := inherited_embedding_scale(self.document, self.config, target_type):
            self._lent_keys[EMBEDDING_SCALE_KEY] = scale
            self.config = self._parse(self._stored)

    @cached_property
    def _target_folder(self) -> ModelFolder:
        if self._given_target is None:
            return self.folder.named_inside(self.target or "")
        return ModelFolder(self._given_target, headers_only=self._headers_only)

    @contextmanager
    def _taking(self, what: str, missing: str) -> Iterator[None]:
        """Says why the target was opened, if that goes wrong."""
        if self._given_target is None and not self.target:
            raise CheckpointError(
                f"{missing} is missing, and config.json names no target to take the {what} from; "
                "name it with --target"
            )
        try:
            yield
        except CheckpointError as error:
            use = f"takes its {what} from its target" if what else "was given a target"
            advice = "; name the target with --target" if self._given_target is None else ""
            raise CheckpointError(f"this drafter {use}, but {error}{advice}") from None

    def _check_lender(self, lender: Lender, name: str) -> None:
        layers, expected = lender.config.layers, self.config.target_layers
        last_tap = max(self.config.tap_layers)
        if layers and expected not in (None, layers):
            raise CheckpointError(
                f"{name} has {layers} layers, and it was trained for a target of {expected}"
            )
        if layers and last_tap > layers:
            raise CheckpointError(f"{name} has {layers} layers, and it taps layer {last_tap}")


def _renamed(tensors: dict[str, StoredTensor], renames: Mapping[str, str]) -> dict[str, StoredTensor]:
    renamed = {}
    for stored, tensor in tensors.items():
        name = next((stored.replace(old, new) for old, new in renames.items() if old in stored), stored)
        if name != stored and name in tensors:
            raise CheckpointError(f"{stored} and {name} are two names of one tensor, and both are stored")
        renamed[name] = tensor
    return renamed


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
