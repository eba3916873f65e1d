"""The embedding or head that a drafter leaves to its target. Only the shards that hold them are fetched."""

import re

from torch import Tensor

from ..errors import CheckpointError
from .folders import ModelFolder
from .target_config import TargetConfig
from .tensor_files import StoredTensor

# Wrappers, such as multimodal ones, put a prefix before the first name of each kind.
_EMBEDDINGS = (
    r"(.+\.)?embed_tokens|((model\.)?llm\.)?embed|tok_embeddings|backbone\.embeddings|transformer\.wte"
)
_HEADS = r"(.+\.)?lm_head|head|output|(model\.)?llm\.unembed"
_MOST_PADDING = 1024  # rows; with more, it is another vocabulary


class Lender:
    """The target's checkpoint. It may pad its vocabulary beyond the drafter's."""

    def __init__(self, folder: ModelFolder, vocab_size: int) -> None:
        self._folder, self._vocab_size = folder, vocab_size
        self.config = TargetConfig(folder)

    def embedding(self, name: str | None = None) -> StoredTensor:
        parts = self._module(re.escape(name.removesuffix(".weight")) if name else _EMBEDDINGS)
        if list(parts) != ["weight"]:
            raise CheckpointError(f"{self._folder.name} has no plain {name or 'embed_tokens.weight'}")
        return self._unpadded(parts["weight"])

    def head(self, target_ids: Tensor | None) -> dict[str, StoredTensor]:
        """The head's tensors by suffix, cut to a pruned vocabulary's rows."""
        parts = self._module(_HEADS)
        if not parts and self.config.ties_head:
            parts = {"weight": self.embedding()}
        if not parts:
            raise CheckpointError(f"lm_head.weight is missing from {self._folder.name}")
        if list(parts) != ["weight"]:
            if target_ids is not None:
                raise CheckpointError(f"the head of {self._folder.name} is quantised, so it can't be pruned")
            return parts
        whole = self._unpadded(parts["weight"])
        if target_ids is None or whole.shape[:1] != (self._vocab_size,):
            return {"weight": whole}
        return {"weight": _rows(whole, target_ids, len(target_ids))}

    def _module(self, pattern: str) -> dict[str, StoredTensor]:
        """By suffix. Of several modules the shortest name wins: the others belong to extras, such as MTP."""
        modules = {name.rpartition(".")[0] for name in self._folder.tensor_names()}
        if not (matching := sorted(module for module in modules if re.fullmatch(pattern, module))):
            return {}
        prefix = min(matching, key=lambda module: (module.startswith("mtp"), len(module))) + "."
        found = self._folder.tensors(lambda name: name.startswith(prefix))
        return {name.removeprefix(prefix): tensor for name, tensor in found.items()}

    def _unpadded(self, tensor: StoredTensor) -> StoredTensor:
        if len(tensor.shape) == 2 and 0 < tensor.shape[0] - self._vocab_size <= _MOST_PADDING:
            return _rows(tensor, slice(self._vocab_size), self._vocab_size)
        return tensor


def _rows(whole: StoredTensor, rows: Tensor | slice, count: int) -> StoredTensor:
    return StoredTensor(whole.dtype, (count, *whole.shape[1:]), lambda: whole.read()[rows])
