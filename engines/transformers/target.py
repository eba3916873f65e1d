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
from .rope import LengthRope
from .stray_window import StrayWindow

# By model type.
_UNSUPPORTED = {
    "cpmant": "reads the whole text in every pass",
    "minimax": "needs a cache class of its own",
    "prophetnet": "reads one token a pass",
    "recurrent_gemma": "keeps its state in its layers, where requests would share it",
}


@dataclass(frozen=True)
class Pass:
    logits: Tensor  # [rows, vocab]; a prefill has only its last row
    taps: Tensor | None  # [rows, n_taps * hidden], if any were asked for


class Target:
    def __init__(self, model: Any) -> None:
        self.model = model
        config = model.config.get_text_config(decoder=True)
        if reason := _UNSUPPORTED.get(config.model_type):
            raise ValueError(f"this engine cannot decode {type(model).__name__}, which {reason}")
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
        self.rope = LengthRope(model, config)
        self._stray_window = StrayWindow(model, self.new_cache().states.layers)
        self._shares_kv = bool(getattr(config, "num_kv_shared_layers", 0))
        self._layers: nn.ModuleList | None = None

    def new_cache(self) -> RequestCache:
        return RequestCache(self.model.config)

    def prefill(
        self,
        cache: RequestCache,
        prompt: Sequence[int],
        chunk: int,
        tap_layers: Sequence[int],
        window: int,
        length: int | None = None,
    ) -> Pass:
        """Reads and commits the prompt. Returns the taps of its last `window` tokens only.

        `length` is what RoPE takes the sequence's length to be, by default the prompt's.
        """
        if len(prompt) > chunk and (self._block_fault or len(prompt) > self._stray_window.size):
            chunk = len(prompt)
        tail: list[Tensor] = []
        for start in range(0, len(prompt), chunk):
            tokens = prompt[start : start + chunk]
            in_window = start + chunk > len(prompt) - window
            result = self._forward(cache, tokens, tap_layers if in_window else (), 1, length or len(prompt))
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
        if self._block_fault:
            refuse_target(self._block_fault)

    @cached_property
    def _block_fault(self) -> str | None:
        """Why only a request's first pass may have several tokens, if that is so."""
        if self._forgets_state():
            return "a pass of several tokens ignores its recurrent state"
        if not self._stray_window.can_mask:
            return "a pass of several tokens ignores the sliding window in its config"
        return None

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
        self,
        cache: RequestCache,
        tokens: Sequence[int],
        tap_layers: Sequence[int],
        logit_rows: int,
        prompt_length: int | None = None,
    ) -> Pass:
        device = self.model.device
        optional = {
            "position_ids": torch.arange(cache.length, cache.length + len(tokens), device=device)[None],
            "logits_to_keep": logit_rows,
        }
        if not prompt_length and (mask := self._stray_window.mask(cache.length, len(tokens))) is not None:
            optional["attention_mask"] = mask
        if tap_layers and self._shares_kv and logit_rows < len(tokens):
            # Given a count, layers that share their KV run on that many rows alone. Given indices, on all.
            optional["logits_to_keep"] = torch.arange(len(tokens) - logit_rows, len(tokens), device=device)
        arguments = {name: value for name, value in optional.items() if name in self._parameters}
        arguments[self._cache_argument] = cache.states
        with (
            self._tapping(tap_layers) as states,
            self.rope.rotating(cache.length, len(tokens), prompt_length),
        ):
            output = self.model(input_ids=torch.tensor([tokens], device=device), use_cache=True, **arguments)
        taps = [self._as_tap(states[layer], len(tokens)).to(device) for layer in tap_layers]
        logits = output.logits[0, -logit_rows:]
        if (cut := self.shape.vocab_size - logits.shape[1]) > 0:
            # The model has dropped its padding, which sampled drafts' candidates may still name.
            logits = nn.functional.pad(logits, (0, cut), value=-torch.inf)
        return Pass(logits, torch.cat(taps, dim=1) if taps else None)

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
            # get_decoder leaves out vision towers, but in a few models it finds the head.
            decoder = self.model.get_decoder()
            parts = (decoder if list(decoder.children()) else self.model).modules()
            lists = (each for each in parts if isinstance(each, nn.ModuleList))
            self._layers = next((each for each in lists if len(each) == self.shape.layers), None)
        if self._layers is None:
            raise ValueError(f"cannot tap {type(self.model).__name__}: found no list of its decoder layers")
        return self._layers[index]

    def _as_tap(self, state: Tensor, rows: int) -> Tensor:
        """[1, rows, hidden] or [1, rows, streams, hidden] to [rows, hidden]."""
        if state.shape[:2] != (1, rows) or state.shape[-1] != self.shape.hidden_size or state.ndim > 4:
            raise ValueError(f"cannot tap {type(self.model).__name__}: its layers pass {list(state.shape)}")
        return state[0] if state.ndim == 3 else state[0].float().mean(1).to(state.dtype)
