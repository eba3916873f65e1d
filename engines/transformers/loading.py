"""Loading a target, and making its short passes cheap on a CPU."""

import os
import platform
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn

from .sources import optional_file, pretrained_source, processors_chat_template
from .weights import check_format, check_weights

_PACKED_FOR_ROWS = 6  # an anchor and the usual block; a hint, as any row count works


def load_target(name: str, device: str | torch.device | None, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """The model and its tokenizer, as transformers builds them."""
    device = _usable_device(device)
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name := os.path.expanduser(name)):
        raise FileNotFoundError(f"cannot load the target {name}: no such folder")
    # On a CPU bf16 is slow, and its near ties fall differently in a verify pass and a plain one.
    default = torch.float32 if device.type == "cpu" else "auto"
    model, tokenizer = load_pretrained(name, dtype=dtype or default)
    return model.to(device).eval(), tokenizer


def load_pretrained(name: str, **options: Any) -> tuple[Any, Any]:
    """A whole model and its tokenizer, or an error. `options` go to the model's `from_pretrained`."""
    source = pretrained_source(name)
    try:
        config = transformers.AutoConfig.from_pretrained(**source)
        check_format(config)
        if path := optional_file(source, "generation_config.json"):
            # The model's loader takes a damaged file for an absent one, and so loses its stop ids.
            transformers.GenerationConfig.from_pretrained(path.parent)
        model, report = _auto_class(config).from_pretrained(
            **source, **options, output_loading_info=True, ignore_mismatched_sizes=True
        )
        check_weights(model, report)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(**source)
        tokenizer.chat_template = tokenizer.chat_template or processors_chat_template(source)
    except (ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"cannot load the target {name}: {error}") from error
    model.name_or_path = name  # with its subfolder and revision, for the log
    return model, tokenizer


def _auto_class(config: Any) -> Any:
    """The language model alone where transformers has a class for it, and else the whole with its towers."""
    for kind in ("CausalLM", "ImageTextToText", "MultimodalLM"):
        auto = getattr(transformers, f"AutoModelFor{kind}", None)
        if auto and type(config) in auto._model_mapping:
            return auto
    raise ValueError(f"transformers has no model of type {config.model_type!r} that generates text")


def _usable_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {name}: {str(error).splitlines()[0]}") from error


class _PackedLinear(nn.Module):
    """An fp32 linear in oneDNN's blocked layout, in which a few rows cost about as much as one.

    The BLAS behind `nn.Linear` rearranges the whole weight on every call of more than one row.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _PACKED_FOR_ROWS)

    @property
    def weight(self) -> Tensor:
        """For the few models that read a linear's weight themselves."""
        return self._packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, "none", [], "")


def pack_linears(model: nn.Module) -> None:
    """Swaps the model's fp32 CPU linears for packed ones. It can no longer be trained, moved or saved."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return
    for name, child in model.named_children():
        if type(child) is nn.Linear and child.weight.dtype == torch.float32 and child.weight.is_cpu:
            setattr(model, name, _PackedLinear(child))
        else:
            pack_linears(child)
