"""Tells the families apart, and leads from a config to its layout and its model."""

from collections.abc import Callable, Collection
from typing import Any

from ...fused._types import KvFormat
from .._config import QUANTIZED_KEY, QUANTIZED_VERSION, Config
from .._layout import Layout
from .._model import Model
from .._parts import Parts
from ..errors import CheckpointError
from .conventions import Conventions
from .deepseek import config as deepseek
from .deepseek.layout import deepseek_layout
from .deepseek.layout import is_drafter_tensor as is_deepseek_tensor
from .deepseek.model import DeepSeekModel
from .dense import config as dense
from .dense.layout import dense_layout
from .dense.model import DenseModel
from .keys import Keys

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


def config_document(config: Config) -> dict[str, Any]:
    if isinstance(config, dense.DenseConfig):
        return dense.config_document(config)
    assert isinstance(config, deepseek.DeepSeekConfig)
    return deepseek.config_document(config)


def tensor_filter(config: Config) -> Callable[[str], bool]:
    """Which stored tensors are the drafter's. DeepSeek's share their files with the target's."""
    return is_deepseek_tensor if isinstance(config, deepseek.DeepSeekConfig) else lambda name: True


def layout_of(config: Config, stored: Collection[str] = ()) -> Layout:
    """`stored` names the checkpoint's tensors, where conversions differ in more than a linear's format."""
    if isinstance(config, deepseek.DeepSeekConfig):
        return deepseek_layout(config, stored)
    assert isinstance(config, dense.DenseConfig)
    return dense_layout(config)


def build_model(config: Config, parts: Parts, kv_format: KvFormat) -> Model:
    if isinstance(config, deepseek.DeepSeekConfig):
        return DeepSeekModel(config, parts, kv_format)
    assert isinstance(config, dense.DenseConfig)
    return DenseModel(config, parts)


def _unsupported(what: str) -> CheckpointError:
    return CheckpointError(f"this is {what}; only {_SUPPORTED}")
