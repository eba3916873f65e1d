"""Tells the families apart, and leads from a config to its layout and its model."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ...fused._types import KvFormat
from .._config import QUANTIZED_KEY, QUANTIZED_VERSION, Config
from .._layout import Layout
from .._model import Model
from .._parts import Parts
from ..errors import CheckpointError
from .conventions import Conventions
from .deepseek import config as deepseek
from .deepseek.layout import deepseek_layout, is_drafter_tensor
from .deepseek.model import DeepSeekModel
from .dense import config as dense
from .dense.layout import dense_layout
from .dense.model import DenseModel
from .keys import Keys


class Family(NamedTuple):
    document: Callable[[Any], dict[str, Any]]  # the config.json that parses to a config
    layout: Callable[[Any, Collection[str]], Layout]  # also given the stored names, as conversions differ
    model: Callable[[Any, Parts, KvFormat], Model]
    owns_tensor: Callable[[str], bool] = lambda name: True  # DeepSeek's share their files with the target's


_FAMILIES: dict[type[Config], Family] = {
    deepseek.DeepSeekConfig: Family(
        deepseek.config_document, deepseek_layout, DeepSeekModel, is_drafter_tensor
    ),
    dense.DenseConfig: Family(dense.config_document, dense_layout, DenseModel),
}
_SUPPORTED = "DeepSeek's V4.1 and V4 drafters, and dense Qwen3-style DSpark and DFlash drafters are supported"
_OTHER_DRAFTERS = {  # by a part of the architecture's name or of a key
    "eagle": "an EAGLE",
    "medusa": "a Medusa",
    "mlpspeculator": "an MLP",
    "dflash2": "a DFlash2",
    "k3dspark": "a K3",
}


def parse_config(document: dict[str, Any], conventions: Conventions | None = None) -> Config:
    keys, conventions = Keys(document), conventions or Conventions()
    quantization = keys.section("quantization_config", optional=True)
    if QUANTIZED_KEY in quantization:
        quantization.require_version(QUANTIZED_KEY, QUANTIZED_VERSION)
    architecture = str(next(iter(keys.get("architectures", list, default=[])), ""))
    model_type = keys.get("model_type", str, default=None)

    if "speculators_model_type" in keys:
        if (algorithm := keys.get("speculators_model_type", str)) not in ("dspark", "dflash"):
            raise _unsupported(f"a speculators {algorithm} drafter")
        return dense.parse_speculators(keys, conventions)
    if model_type in deepseek.MODEL_TYPES:
        return deepseek.parse_deepseek(keys, conventions)
    for marker, kind in _OTHER_DRAFTERS.items():
        if any(marker in name.lower() for name in (architecture, *keys.values)):
            raise _unsupported(f"{kind} drafter ({architecture})")
    if "dflash_config" in keys or "target_layer_ids" in keys or "aux_hidden_state_layer_ids" in keys:
        if "gemma" in f"{architecture} {model_type}".lower():
            raise _unsupported(f"a drafter with Gemma layers ({architecture or model_type})")
        return dense.parse_flat(keys, architecture, conventions)
    if "draft_vocab_size" in keys:
        raise _unsupported(f"an EAGLE-style drafter ({architecture})")
    raise CheckpointError(
        f"config.json describes a model without a DSpark drafter (model_type is {model_type!r}). If it is "
        "the target, give the checkpoint of the drafter that was trained for it"
    )


def family_of(config: Config) -> Family:
    return _FAMILIES[type(config)]


def config_document(config: Config) -> dict[str, Any]:
    return family_of(config).document(config)


def layout_of(config: Config, stored: Collection[str] = ()) -> Layout:
    return family_of(config).layout(config, stored)


def build_model(config: Config, parts: Parts, kv_format: KvFormat) -> Model:
    return family_of(config).model(config, parts, kv_format)


def _unsupported(what: str) -> CheckpointError:
    return CheckpointError(f"this is {what}; only {_SUPPORTED}")
