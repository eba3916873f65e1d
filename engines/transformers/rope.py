"""RoPE whose frequencies follow the sequence's length: LongRoPE and dynamic NTK.

transformers takes that length from a pass's last position. `generate` reads a prompt in one pass, and then a
token at a time. Our passes are cut elsewhere, so each row is given the rotation that it would have had there.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Their `generate` drops the cache when an answer passes the original length.
_REREADING = ("phi3", "phimoe", "phi4_multimodal")


class LengthRope:
    """Does nothing for a model whose frequencies are fixed."""

    def __init__(self, model: Any, config: Any) -> None:
        rotaries = [module for module in model.modules() if hasattr(module, "rope_type")]
        if not rotaries and (kinds := [each for each in _kinds(config) if _follows_length(each)]):
            raise ValueError(
                f"{type(model).__name__} has {kinds[0]} RoPE, which follows the length, "
                "and computes it outside transformers' rotary modules"
            )
        self._spans = {module: spans for module in rotaries if (spans := list(_changing_spans(module)))}
        self.rereads_at: int | None = None  # the cache's length at which its keys must be computed again
        if self._spans and config.model_type in _REREADING:
            self.rereads_at = getattr(config, "original_max_position_embeddings", None)

    def __bool__(self) -> bool:
        return bool(self._spans)

    @contextmanager
    def rotating(self, start: int, rows: int, prompt_length: int | None) -> Iterator[None]:
        """For a pass from position `start`. Without a `prompt_length`, each row is a decoding step."""
        length = prompt_length or start + rows
        with ExitStack() as hooks:
            for module, spans in self._spans.items():
                if any(first <= length and start < last for first, last in spans):
                    hook = partial(_rotate_as_generate, prompt_length)
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield


def _follows_length(kind: str) -> bool:
    return kind == "longrope" or "dynamic" in kind


def _sections(config: Any) -> dict[str | None, dict[str, Any]]:
    """RoPE's parameters by layer type, or under None if all layers share them."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return {name: each for name, each in parameters.items() if isinstance(each, dict)} or {None: parameters}


def _kinds(config: Any) -> list[str]:
    return [section.get("rope_type") or "default" for section in _sections(config).values()]


def _changing_spans(rotary: Any) -> Iterator[tuple[int, int]]:
    """The first and last length after which the rotation changes."""
    for name, section in _sections(getattr(rotary, "config", None)).items():
        kind = rotary.rope_type.get(name) if isinstance(rotary.rope_type, dict) else rotary.rope_type
        if "dynamic" in (kind or ""):
            yield rotary.original_max_seq_len, sys.maxsize
        if kind == "longrope" or (kind != "default" and "long_mscale" in section):
            yield (section["original_max_position_embeddings"],) * 2


def _rotate_as_generate(prompt_length: int | None, rotary: nn.Module, args: Any, kwargs: Any, _: Any) -> Any:
    named = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    x, positions = named.pop("x"), named.pop("position_ids")  # [..., rows]
    first = torch.zeros_like(positions[..., :1])

    def tables(at: Tensor) -> tuple[Tensor, ...]:
        """Cosines and sines, or one complex table: [..., rows, dim]."""
        output = rotary.forward(x, at, **named)
        return (output,) if isinstance(output, Tensor) else output

    # Dynamic NTK keeps the longest length that it has seen, from any request, until it sees a short one.
    tables(first)
    if prompt_length is None:
        rows = [tables(row) for row in positions.split(1, dim=-1)]
        result = tuple(torch.cat(each, dim=-2) for each in zip(*rows, strict=True))
    else:
        with_last = torch.cat([positions, first + prompt_length - 1], dim=-1)
        result = tuple(each[..., :-1, :] for each in tables(with_last))
    tables(first)
    return result if len(result) > 1 else result[0]
