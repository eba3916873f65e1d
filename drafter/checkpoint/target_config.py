"""What a drafter needs of its target's config.json, as transformers would read it."""

from copy import deepcopy
from functools import cached_property
from typing import Any

from ..errors import CheckpointError
from .folders import ModelFolder

# Where wrappers keep their language model.
_TEXT_SECTIONS = ("text_config", "decoder", "generator", "thinker_config", "llm_config", "language_config")


class TargetConfig:
    """transformers takes seconds to import, so it is asked only for what the file doesn't plainly say."""

    def __init__(self, folder: ModelFolder) -> None:
        self._name, document = folder.name, folder.read_json("config.json")
        self._document = self._text = document if isinstance(document, dict) else {}
        while inner := [self._text[key] for key in _TEXT_SECTIONS if isinstance(self._text.get(key), dict)]:
            self._text = inner[0]

    @property
    def layers(self) -> int | None:
        return self._count("num_hidden_layers")

    @property
    def vocab_size(self) -> int | None:
        return self._count("vocab_size")

    @property
    def ties_head(self) -> bool:
        """Whether a head that isn't stored is the embedding. Each model type has its own default."""
        key = "tie_word_embeddings"
        stated = [each.get(key) for each in (self._document, self._text)]
        if stated[0] is not None and stated[1] in (None, stated[0]):
            return bool(stated[0])
        if self._parsed is not None:
            return bool(getattr(self._parsed, key, getattr(self._parsed_text, key, False)))
        return next((bool(each) for each in stated if each is not None), True)  # older configs omit a true

    def stated(self, key: str) -> Any:
        return self._document.get(key) if self._text.get(key) is None else self._text[key]

    def _count(self, key: str) -> int | None:
        value = self.stated(key) or getattr(self._parsed_text, key, None)
        return value if type(value) is int and value > 0 else None

    @property
    def _parsed_text(self) -> Any:
        return None if self._parsed is None else self._parsed.get_text_config(decoder=True)

    @cached_property
    def _parsed(self) -> Any:
        """None for a model type that transformers doesn't have. A target's own code is never run."""
        if not isinstance(model_type := self._document.get("model_type"), str):
            return None
        from transformers import CONFIG_MAPPING

        if model_type not in CONFIG_MAPPING:
            return None
        try:
            return CONFIG_MAPPING[model_type].from_dict(deepcopy(self._document))
        except Exception as error:  # its validation raises several kinds
            reason = " ".join(str(error).split())
            raise CheckpointError(f"transformers can't read the config of {self._name}: {reason}") from None
