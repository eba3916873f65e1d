"""Passes of the target model, and the taps taken on the way."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..fit import TargetShape
from .cache import RequestCache, refuse_target


@dataclass(frozen=True)
class Pass:
    logits: Tensor  # [rows, vocab]; a prefill has only its last row
    taps: Tensor | None  # [rows, n_taps * hidden], if any were asked for


class Target:
    def __init__(self, model: Any) -> None:
        self.model = model
        config = model.config.get_text_config(decoder=True)
        self.shape = TargetShape(config.hidden_size, config.vocab_size, config.num_hidden_layers)
        # A table of learned positions ends. Rotary ones don't, and scaled ones go past the stated length.
        rotary = getattr(config, "rope_parameters", None)
        stated = getattr(config, "max_position_embeddings", None)
        self.context_length: int = stated if stated and not rotary else sys.maxsize
        self._parameters = inspect.signature(model.forward).parameters
        cache_names = [name for name in ("cache", "past_key_values") if name in self._parameters]
        if model.config.is_encoder_decoder or not cache_names or not model.can_generate():
            raise ValueError(f"{type(model).__name__} is not a causal LM with a standard transformers cache")
        self._cache_argument = cache_names[0]
        self._layers: nn.ModuleList | None = None

    def new_cache(self) -> RequestCache:
        return RequestCache(self.model.config)

    def prefill(
        self, cache: RequestCache, prompt: Sequence[int], chunk: int, tap_layers: Sequence[int], window: int
    ) -> Pass:
        """Reads and commits the prompt. Returns the taps of its last `window` tokens only."""
        if len(prompt) > chunk and self._forgets_state:
            chunk = len(prompt)
        tail: list[Tensor] = []
        for start in range(0, len(prompt), chunk):
            tokens = prompt[start : start + chunk]
            in_window = start + chunk > len(prompt) - window
            result = self._forward(cache, tokens, tap_layers if in_window else (), logit_rows=1)
            cache.commit(len(tokens), len(tokens))
            if result.taps is not None:
                tail.append(result.taps)
        return Pass(result.logits, torch.cat(tail)[-window:] if tail else None)

    def verify(self, cache: RequestCache, tokens: Sequence[int], tap_layers: Sequence[int]) -> Pass:
        """Reads an anchor and its drafts. The caller then commits as many of them as it keeps."""
        cache.begin(drafts=len(tokens) - 1)
        return self._forward(cache, tokens, tap_layers, logit_rows=len(tokens))

    @torch.inference_mode()
    def check_speculation(self) -> None:
        """Runs a round on a scratch cache, so that a target we can't tap or roll back is refused up front."""
        cache = self.new_cache()
        self.prefill(cache, [0, 0], 2, (), 0)
        self.verify(cache, [0, 0, 0], (0, self.shape.layers))
        cache.commit(3, 2)
        if self._forgets_state:
            refuse_target("a pass of several tokens ignores its recurrent state")

    @cached_property
    def _forgets_state(self) -> bool:
        """Some recurrent layers take any pass of several tokens for a prompt's start, without an error."""
        if not self.new_cache().is_recurrent:
            return False
        logits = []
        for value in (0, 100):
            cache = self.new_cache()
            self.prefill(cache, [0], 1, (), 0)
            if not (states := cache.recurrent_states()):
                return False
            for state in states:
                state.fill_(value)
            logits.append(self._forward(cache, [1, 2], (), logit_rows=2).logits)
        return torch.equal(*logits)

    def _forward(
        self, cache: RequestCache, tokens: Sequence[int], tap_layers: Sequence[int], logit_rows: int
    ) -> Pass:
        device = self.model.device
        optional = {
            "position_ids": torch.arange(cache.length, cache.length + len(tokens), device=device)[None],
            "logits_to_keep": logit_rows,
        }
        arguments = {name: value for name, value in optional.items() if name in self._parameters}
        arguments[self._cache_argument] = cache.states
        with self._tapping(tap_layers) as states:
            output = self.model(input_ids=torch.tensor([tokens], device=device), use_cache=True, **arguments)
        taps = [self._as_tap(states[layer], len(tokens)).to(device) for layer in tap_layers]
        return Pass(output.logits[0, -logit_rows:], torch.cat(taps, dim=1) if taps else None)

    @contextmanager
    def _tapping(self, tap_layers: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        """Hooks rather than `output_hidden_states`, whose last entry has been through the final norm."""
        states: dict[int, Tensor] = {}

        # Both copy, because some layers add to the residual in place.
        def keep_input(layer: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            states[layer] = (args[0] if args else kwargs["hidden_states"]).clone()

        def keep_output(_: nn.Module, args: Any, output: Any) -> None:
            states[self.shape.layers] = (output if isinstance(output, Tensor) else output[0]).clone()

        with ExitStack() as hooks:
            for layer in set(tap_layers):
                if layer == self.shape.layers:
                    hooks.enter_context(self._layer(-1).register_forward_hook(keep_output))
                else:
                    hook = partial(keep_input, layer)
                    hooks.enter_context(self._layer(layer).register_forward_pre_hook(hook, with_kwargs=True))
            yield states

    def _layer(self, index: int) -> nn.Module:
        if self._layers is None:
            lists = (each for each in self.model.get_decoder().modules() if isinstance(each, nn.ModuleList))
            self._layers = next((each for each in lists if len(each) == self.shape.layers), None)
        if self._layers is None:
            raise ValueError(f"cannot tap {type(self.model).__name__}: found no list of its decoder layers")
        return self._layers[index]

    def _as_tap(self, state: Tensor, rows: int) -> Tensor:
        """[1, rows, hidden] or [1, rows, streams, hidden] to [rows, hidden]."""
        if state.shape[:2] != (1, rows) or state.shape[-1] != self.shape.hidden_size or state.ndim > 4:
            raise ValueError(f"cannot tap {type(self.model).__name__}: its layers pass {list(state.shape)}")
        return state[0] if state.ndim == 3 else state[0].float().mean(1).to(state.dtype)
