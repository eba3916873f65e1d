"""The embedding or head that a drafter leaves to its target. Only the shards that hold them are fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ._errors import CheckpointError
from ._folders import ModelFolder
from ._tensor_files import StoredTensor

# As text models, multimodal wrappers and DeepSeek name them.
_EMBEDDINGS = (
    "model.embed_tokens",
    "model.language_model.embed_tokens",
    "language_model.model.embed_tokens",
    "embed_tokens",
    "embed",
)
_HEADS = ("lm_head", "language_model.lm_head", "head")


@dataclass(frozen=True)
class _ChosenRows(StoredTensor):
    whole: StoredTensor
    rows: Tensor

    def read(self) -> Tensor:
        return self.whole.read()[self.rows]


class Lender:
    """The target's checkpoint. It may pad its vocabulary beyond the drafter's."""

    def __init__(self, folder: ModelFolder, vocab_size: int) -> None:
        self._folder, self._vocab_size = folder, vocab_size
        self._config: dict[str, Any] = {}
        if isinstance(document := folder.read_json("config.json"), dict):
            text = document.get("text_config")
            self._config = document | (text if isinstance(text, dict) else {})

    @property
    def layers(self) -> int | None:
        layers = self._config.get("num_hidden_layers")
        return layers if type(layers) is int and layers > 0 else None

    def embedding(self, name: str | None = None) -> StoredTensor:
        names = [name] if name else [f"{module}.weight" for module in _EMBEDDINGS]
        found = self._folder.tensors(names.__contains__)
        if not found:
            raise CheckpointError(f"{names[0]} is missing from {self._folder.name}")
        return self._unpadded(found[min(found, key=names.index)])

    def head(self, target_ids: Tensor | None) -> dict[str, StoredTensor]:
        """The head's tensors by suffix, cut to a pruned vocabulary's rows."""
        parts = self._module(_HEADS)
        if not parts and self._config.get("tie_word_embeddings") is not False:
            parts = {"weight": self.embedding()}
        if not parts:
            raise CheckpointError(f"{_HEADS[0]}.weight is missing from {self._folder.name}")
        if list(parts) != ["weight"]:
            if target_ids is not None:
                raise CheckpointError(f"the head of {self._folder.name} is quantised, so it can't be pruned")
            return parts
        whole = self._unpadded(parts["weight"])
        if target_ids is None or whole.shape[:1] != (self._vocab_size,):
            return {"weight": whole}
        shape = (len(target_ids), *whole.shape[1:])
        return {
            "weight": _ChosenRows(whole.name, whole.path, whole.offset, whole.dtype, shape, whole, target_ids)
        }

    def _module(self, modules: Sequence[str]) -> dict[str, StoredTensor]:
        found = self._folder.tensors(lambda name: name.rpartition(".")[0] in modules)
        for module in modules:
            prefix = f"{module}."
            if parts := {
                name.removeprefix(prefix): t for name, t in found.items() if name.startswith(prefix)
            }:
                return parts
        return {}

    def _unpadded(self, tensor: StoredTensor) -> StoredTensor:
        if len(tensor.shape) != 2:
            return tensor
        return replace(tensor, shape=(min(tensor.shape[0], self._vocab_size), tensor.shape[1]))
