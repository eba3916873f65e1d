"""The embedding or head that a drafter leaves to its target. Only the shards that hold them are fetched."""

import re
from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...exl3.formats import Exl3Matrix, Matrix, is_activation_scale, matrix_tensors, read_matrix
from ...exl3.formats.trellis import padded
from ...protocol.info import MOST_PADDING
from ..errors import CheckpointError
from ..families.keys import Keys
from ..families.quantization import QUANTIZATION_KEY, refuse_transforms
from .folders import ModelFolder
from .target_config import TargetConfig
from .tensor_files import StoredTensor

# Wrappers, such as multimodal ones, put a prefix before the first name of each kind.
_EMBEDDINGS = (
    r"(.+\.)?embed_tokens|((model\.)?llm\.)?embed|tok_embeddings|backbone\.embeddings|transformer\.wte"
)
_HEADS = r"(.+\.)?lm_head|head|output|(model\.)?llm\.unembed"
_HEAD = "lm_head"  # in messages


class Lender:
    """The target's checkpoint. It may pad its vocabulary beyond the drafter's."""

    def __init__(self, folder: ModelFolder, vocab_size: int) -> None:
        self._folder, self._vocab_size = folder, vocab_size
        self.config = TargetConfig(folder)

    @property
    def quantization(self) -> Keys:
        document = Keys({QUANTIZATION_KEY: self.config.stated(QUANTIZATION_KEY)}, f"{self._folder.name}'s ")
        return document.section(QUANTIZATION_KEY, optional=True)

    def embedding(self, name: str | None = None) -> StoredTensor:
        parts = self._module(re.escape(name.removesuffix(".weight")) if name else _EMBEDDINGS)
        if list(parts) != ["weight"]:
            raise CheckpointError(f"{self._folder.name} has no plain {name or 'embed_tokens.weight'}")
        return self._unpadded(parts["weight"])

    def head(self, in_features: int, target_ids: Tensor | None) -> dict[str, StoredTensor]:
        """The head's tensors by suffix, cut to a pruned vocabulary's rows."""
        parts = self._module(_HEADS)
        if not parts and self.config.ties_head:
            parts = {"weight": self.embedding()}
        if not parts:
            raise CheckpointError(f"lm_head.weight is missing from {self._folder.name}")
        if list(parts) != ["weight"]:
            try:
                return parts | self._cut_quantized(parts, in_features, target_ids)
            except ValueError as error:
                raise CheckpointError(f"in {self._folder.name}, {error}") from None
        whole = self._unpadded(parts["weight"])
        if target_ids is None or whole.shape[:1] != (self._vocab_size,):
            return {"weight": whole}
        return {"weight": _rows(whole, target_ids, len(target_ids))}

    def _cut_quantized(
        self, parts: dict[str, StoredTensor], in_features: int, target_ids: Tensor | None
    ) -> dict[str, StoredTensor]:
        """The parts that lose padding or pruned rows, if any do. They stay in their format."""

        def whole(fetch: Callable[[StoredTensor], Tensor]) -> Matrix:
            return read_matrix({f"{_HEAD}.{k}": fetch(part) for k, part in parts.items()}, _HEAD, in_features)

        def cut(matrix: Matrix) -> dict[str, Tensor]:
            matrix = matrix.slice_outputs(0, self._vocab_size)
            return matrix_tensors(matrix if target_ids is None else matrix.take_outputs(target_ids), _HEAD)

        def read(key: str) -> Tensor:
            return cut(whole(lambda part: part.read()))[key]

        outline = whole(StoredTensor.outline)
        wanted = padded(self._vocab_size) if isinstance(outline, Exl3Matrix) else self._vocab_size
        padding = outline.out_features - wanted
        if not 0 <= padding <= MOST_PADDING or (not padding and target_ids is None):
            return {}
        return {
            key.removeprefix(f"{_HEAD}."): StoredTensor(part.dtype, tuple(part.shape), partial(read, key))
            for key, part in cut(outline).items()
        }

    def _module(self, pattern: str) -> dict[str, StoredTensor]:
        """By suffix. Of several modules the shortest name wins: the others belong to extras, such as MTP."""
        refuse_transforms(self.quantization)
        modules = {name.rpartition(".")[0] for name in self._folder.tensor_names()}
        if not (matching := sorted(module for module in modules if re.fullmatch(pattern, module))):
            return {}
        prefix = min(matching, key=lambda module: (module.startswith("mtp"), len(module))) + "."
        found = self._folder.tensors(lambda name: name.startswith(prefix) and not is_activation_scale(name))
        return {name.removeprefix(prefix): tensor for name, tensor in found.items()}

    def _unpadded(self, tensor: StoredTensor) -> StoredTensor:
        if len(tensor.shape) == 2 and 0 < tensor.shape[0] - self._vocab_size <= MOST_PADDING:
            return _rows(tensor, slice(self._vocab_size), self._vocab_size)
        return tensor


def _rows(whole: StoredTensor, rows: Tensor | slice, count: int) -> StoredTensor:
    return StoredTensor(whole.dtype, (count, *whole.shape[1:]), lambda: whole.read()[rows])
