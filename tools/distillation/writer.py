"""Large-batch generation with the target, keeping the hidden states that training needs."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface
from transformers.cache_utils import Cache, DynamicLayer

from ...engines.transformers.chat import as_user_turn
from ...engines.transformers.loading import load_pretrained
from ...engines.transformers.stops import default_stop_ids

_ATTENTION = "dspark_folded_groups"
_PREFILL_COLUMNS = 8  # keeps a large batch's activations near the cache
_CACHE_GROWTH = 16
_SAMPLING_TOP_K = 50


def _attend_with_folded_groups(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Treats the query heads of one KV head as more rows, so the cache is read once and never copied."""
    batch, heads, rows, width = query.shape
    folded = (query * scaling).reshape(batch, key.shape[1], -1, width)
    scores = (folded @ key.transpose(2, 3)).view(batch, heads, rows, -1) + mask
    out = scores.softmax(-1).view(batch, key.shape[1], -1, key.shape[2]) @ value
    return out.view(batch, heads, rows, width).transpose(1, 2), None


def _capacity(columns: int) -> int:
    return -(-columns // _CACHE_GROWTH) * _CACHE_GROWTH


class _ChunkedLayer(DynamicLayer):
    """A KV layer that grows in chunks. Growing by a token would copy the whole cache at every step."""

    _filled = 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        start, self._filled = self._filled, self._filled + key_states.shape[2]
        if not start:
            self._storage = [key_states[:, :, :0], value_states[:, :, :0]]
        if missing := _capacity(self._filled) - self._storage[0].shape[2]:
            self._storage = [pad(storage, (0, 0, 0, missing)).contiguous() for storage in self._storage]
        for storage, states in zip(self._storage, (key_states, value_states), strict=True):
            storage[:, :, start : self._filled] = states
        return tuple(self._storage)

    def get_seq_length(self) -> int:
        return self._filled


@dataclass(frozen=True)
class Written:
    """One prompt and its continuation. The last token has not been read, so it has no states."""

    tokens: Tensor  # [n]
    prompt_length: int
    states: Tensor  # [n - 1, taps + 1, hidden]: the taps, then the input of the target's head


class Writer:
    """The target model, set up for throughput. It must use full attention in every layer."""

    def __init__(self, target: str, device: str, dtype: torch.dtype) -> None:
        AttentionInterface.register(_ATTENTION, _attend_with_folded_groups)
        model, self.tokenizer = load_pretrained(target, dtype=dtype, attn_implementation=_ATTENTION)
        self.model = model.to(device).eval()
        if model.config.get_text_config(decoder=True) is not model.config:
            raise ValueError(f"cannot distil from {target}: {type(model).__name__} is not a text-only model")
        layer_types = getattr(model.config, "layer_types", None) or ()
        other_layers = set(layer_types) - {"full_attention"}
        if not layer_types and getattr(model.config, "sliding_window", None):
            other_layers.add("sliding_attention")
        if not model._supports_attention_backend:
            other_layers.add("non-standard attention")
        if other_layers:
            raise ValueError(f"cannot distil from {target}: it has {', '.join(sorted(other_layers))} layers")
        renamed = "cache" in inspect.signature(model.base_model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"
        self.stop_ids = torch.tensor(sorted(default_stop_ids(model, self.tokenizer)), dtype=torch.int64)

    def chat_text(self, prompt: str) -> str:
        return as_user_turn(self.tokenizer, prompt) if self.tokenizer.chat_template else prompt

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template)

    @torch.inference_mode()
    def write(
        self,
        prompts: Sequence[Sequence[int]],
        new_tokens: int,
        tap_layers: Sequence[int] = (),
        sampler: torch.Generator | None = None,
    ) -> list[Written]:
        """Continues each prompt up to a stop token: greedily, or by sampling if given a generator."""
        config, device = self.model.config, self.model.device
        width = max(map(len, prompts))
        total = width + new_tokens
        padding = torch.tensor([width - len(prompt) for prompt in prompts], device=device)
        tokens = torch.tensor([[0] * (width - len(p)) + list(p) + [0] * new_tokens for p in prompts])
        states = torch.empty(
            len(prompts), total - 1, len(tap_layers) + 1, config.hidden_size, dtype=torch.bfloat16
        )
        cache = Cache(layers=[_ChunkedLayer() for _ in range(config.num_hidden_layers)])
        columns = torch.arange(_capacity(total), device=device)
        ends = [*range(_PREFILL_COLUMNS, width, _PREFILL_COLUMNS), *range(width, total)]
        for start, end in zip([0, *ends], ends, strict=False):
            rows, keys = columns[start:end, None], columns[: _capacity(end)]
            # A padding row sees itself, which keeps its softmax finite.
            visible = ((keys <= rows) & (keys >= padding[:, None, None])) | (keys == rows)
            out = self.model.base_model(
                input_ids=tokens[:, start:end].to(device),
                attention_mask=torch.where(visible[:, None], 0.0, -torch.inf).to(self.model.dtype),
                position_ids=(columns[start:end] - padding[:, None]).clamp(min=0),
                output_hidden_states=bool(tap_layers),
                **{self._cache_argument: cache},
            )
            taps = [out.hidden_states[layer] for layer in tap_layers]
            states[:, start:end] = torch.stack([*taps, out.last_hidden_state], dim=2)
            if end >= width:
                tokens[:, end] = self._pick(out.last_hidden_state[:, -1], sampler)
        written = []
        for row, first in enumerate(padding.tolist()):
            stops = torch.isin(tokens[row, width:], self.stop_ids).nonzero()
            end = width + int(stops[0]) + 1 if len(stops) else total
            written.append(Written(tokens[row, first:end], width - first, states[row, first : end - 1]))
        return written

    def _pick(self, hidden: Tensor, sampler: torch.Generator | None) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden).float()
        if sampler is None:
            return logits.argmax(-1).cpu()
        best, ids = (part.cpu() for part in logits.topk(_SAMPLING_TOP_K))
        return ids.gather(1, torch.multinomial(best.softmax(-1), 1, generator=sampler))[:, 0]
