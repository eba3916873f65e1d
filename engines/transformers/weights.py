"""Refuses a target that transformers would load only in part. It fills gaps at random, and only warns."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

# Masks and tables that old versions saved, and scales for a quantised KV cache.
_NOT_WEIGHTS = re.compile(
    r"\.((attn|attention)\.(bias|masked_bias|causal_mask)|inv_freq|(k|v|kv|q|prob)_scale)$"
)
_EXTRA_LAYERS = re.compile("nextn|mtp")  # in the config keys that count them
_SHOWN = 3


def check_format(config: Any) -> None:
    """Before anything large is downloaded or allocated."""
    for section in (config, config.get_text_config(decoder=True)):
        method = (getattr(section, "quantization_config", None) or {}).get("quant_method")
        if method is not None and method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
            raise ValueError(
                f"its quantization_config says {str(method).upper()!r}, a format that transformers cannot "
                "read. Use the unquantised model"
            )


def check_weights(model: Any, report: Mapping[str, Any]) -> None:
    """`report` is `from_pretrained`'s loading info."""
    modules = dict(model.named_modules(remove_duplicate=False))
    config = vars(model.config) | vars(model.config.get_text_config(decoder=True))
    has_extra_layers = any(value and _EXTRA_LAYERS.search(key) for key, value in config.items())
    unread = [name for name in report["unexpected_keys"] if _matters(name, modules, has_extra_layers)]
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    faults = [
        f"{fault}: {_some(names)}"
        for fault, names in (
            ("missing weights", report["missing_keys"]),
            ("weights of another shape than its config gives", misshapen),
            (f"weights that {type(model).__name__} does not read", unread),
        )
        if names
    ]
    if any(name.endswith(".trellis") for name in unread):
        faults.append("they are in EXL3, which transformers cannot read")
    if faults:
        raise ValueError(f"it has {'; '.join(faults)}")


def _matters(name: str, modules: Mapping[str, nn.Module], has_extra_layers: bool) -> bool:
    """Whether an unread tensor belongs to a layer, an embedding or the head, unlike a vision tower's."""
    parts = name.split(".")
    paths = (".".join(parts[:count]) for count in range(len(parts)))
    *outer, owner = (modules[path] for path in paths if path in modules)
    if isinstance(owner, nn.ModuleList) and not any(isinstance(each, nn.ModuleList) for each in outer):
        return not has_extra_layers  # multi-token prediction is stored as layers past the last
    inside = any(isinstance(each, nn.ModuleList) for each in outer) or not list(owner.children())
    return inside and not _NOT_WEIGHTS.search(name)


def _some(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:_SHOWN]))
    return shown + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
