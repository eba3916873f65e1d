"""Loading a target, and making its short passes cheap on a CPU."""

import logging
import os
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

from ...protocol.hub_ids import commit_of, parse_hub_id
from ...protocol.reading import MIB, failure, read_json, too_large

log = logging.getLogger("dspark.engines")

_TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json")
_TEXT_FILES = ("*config.json", "*.index.json", "*.jinja", *_TOKENIZER_FILES)
_MOST_TEXT_BYTES = 256 * MIB
_PACKED_FOR_ROWS = 6  # an anchor and the usual block; a hint, as any row count works


def load_target(name: str, device: str | torch.device | None, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """The model and its tokenizer, as transformers builds them."""
    device = _usable_device(device)
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name := os.path.expanduser(name)):
        raise FileNotFoundError(f"cannot load the target {name}: no such folder")
    # On a CPU bf16 is slow, and its near ties fall differently in a verify pass and a plain one.
    default = torch.float32 if device.type == "cpu" else "auto"
    source = pretrained_source(name)
    model: Any = AutoModelForCausalLM.from_pretrained(**source, dtype=dtype or default)
    return model.to(device).eval(), AutoTokenizer.from_pretrained(**source)


def pretrained_source(name: str) -> dict[str, Any]:
    """`from_pretrained`'s arguments for a folder or a hub id, so that every part comes from one commit."""
    if os.path.isdir(name) or not (hub_id := parse_hub_id(name)):
        _check_text_files(Path(name))
        return {"pretrained_model_name_or_path": name}
    repository, subfolder, revision = hub_id
    config_file = cached_file(repository, "config.json", subfolder=subfolder, revision=revision)
    if config_file:
        _check_text_files(Path(config_file).parent)
    if commit := config_file and commit_of(config_file):
        log.info("%s is commit %s", name, commit)
    return {
        "pretrained_model_name_or_path": repository,
        "subfolder": subfolder,
        "revision": commit or revision,
    }


def _check_text_files(folder: Path) -> None:
    """transformers would read them whole, whatever their size."""
    for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file()):
        try:
            if path.name == "config.json":
                read_json(path, _MOST_TEXT_BYTES)
            elif path.stat().st_size > _MOST_TEXT_BYTES:
                raise too_large(_MOST_TEXT_BYTES)
        except ValueError as error:
            raise failure(f"read {path}", error) from None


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
