"""Tells the families apart, and leads from a config to its layout and its model."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from ...fused.types import KvFormat
from ..model.base import Model
from ..model.config import QUANTIZED_KEY, QUANTIZED_VERSION, Config
from ..model.layout import Layout
from ..model.parts import Parts
from .architectures import architecture_of
from .auditing import refuse_unknown_keys
from .conventions import Conventions
from .deepseek import config as deepseek
from .deepseek.layout import deepseek_layout, is_drafter_tensor
from .deepseek.model import DeepSeekModel
from .dense import config as dense
from .dense.layout import dense_layout
from .dense.model import DenseModel
from .keys import Keys
from .quantization import QUANTIZATION_KEY


class Family(NamedTuple):
    document: Callable[[Any], dict[str, Any]]  # the config.json that parses to a config
    layout: Callable[[Any, Collection[str]], Layout]  # also given the stored names, as conversions differ
    model: Callable[[Any, Parts, KvFormat], Model]
    owns_tensor: Callable[[str], bool] = lambda name: True  # DeepSeek's share their files with the target's
    mask_row_file: str | None = None  # a pickle that some trainers put beside the weights


_FAMILIES: dict[type[Config], Family] = {
    deepseek.DeepSeekConfig: Family(
        deepseek.config_document, deepseek_layout, DeepSeekModel, is_drafter_tensor
    ),
    dense.DenseConfig: Family(
        dense.config_document, dense_layout, DenseModel, mask_row_file="mask_embedding.pt"
    ),
}


def parse_config(
    document: dict[str, Any], conventions: Conventions | None = None, stored: Collection[str] | None = None
) -> Config:
    """`stored` names the tensors, once they are known."""
    keys = Keys(document)
    conventions = (conventions or Conventions()).over(keys)
    quantization = keys.section(QUANTIZATION_KEY, optional=True)
    if is_our_copy := QUANTIZED_KEY in quantization:
        quantization.require_version(QUANTIZED_KEY, QUANTIZED_VERSION)
        keys.is_settled = True  # release 0.1 copied keys that disagree, and obeyed the innermost
    config: Config
    if _is_deepseek(keys):
        config = deepseek.parse_deepseek(keys, conventions)
    else:
        config = dense.parse_dense(keys, architecture_of(keys), conventions, stored)
    if not is_our_copy:  # whoever made the copy has vouched for its keys
        refuse_unknown_keys(keys, conventions.ignore_keys)
    return replace(config, unread_keys=tuple(sorted(keys.unread())))


def needs_target_vocabulary(document: dict[str, Any]) -> bool:
    keys = Keys(document)
    return "vocab_size" not in keys and not _is_deepseek(keys) and architecture_of(keys).borrows_vocabulary


def family_of(config: Config) -> Family:
    return _FAMILIES[type(config)]


def config_document(config: Config) -> dict[str, Any]:
    return family_of(config).document(config)


def layout_of(config: Config, stored: Collection[str] = ()) -> Layout:
    return family_of(config).layout(config, stored)


def build_model(config: Config, parts: Parts, kv_format: KvFormat) -> Model:
    return family_of(config).model(config, parts, kv_format)


def _is_deepseek(keys: Keys) -> bool:
    return keys.find("model_type") in deepseek.MODEL_TYPES and "speculators_model_type" not in keys
