"""One request's cache, and taking rejected drafts back out of it."""

import inspect
from typing import Any, NoReturn

import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer


class RequestCache:
    """transformers' own cache and rollback, with the checks that it leaves to its caller."""

    def __init__(self, config: Any) -> None:
        self.states: Any = DynamicCache(config=config)
        self.length = 0  # committed tokens
        self._recording = False
        for index, layer in enumerate(self.states.layers):
            # Older sliding layers forget what a rollback needs. A full layer keeps it, and the mask slides.
            if type(layer) is DynamicSlidingWindowLayer and not _can_record(layer):
                self.states.layers[index] = DynamicLayer()

    @property
    def is_recurrent(self) -> bool:
        return any(map(_is_recurrent, self.states.layers))

    def recurrent_states(self) -> list[Tensor]:
        held = (layer.recurrent_states for layer in self.states.layers if _is_recurrent(layer))
        groups = (each.values() if isinstance(each, dict) else [each] for each in held)  # varies by version
        return [state for group in groups for state in group if state is not None]

    def begin(self, drafts: int) -> None:
        """Call before a pass whose last `drafts` rows may be taken back."""
        self._recording |= drafts > 0
        if not self._recording:
            return
        for layer in self.states.layers:
            if _is_recurrent(layer) and not _can_record(layer, "recurrent_states_to_keep"):
                refuse_target("this version keeps no past recurrent states, as 5.27 does")
            if not _can_crop(layer):
                refuse_target(f"its {type(layer).__name__} cache cannot be cropped")
            if _is_recurrent(layer):
                # Set for each pass: with fewer states than drafts, crop restores a wrong one silently.
                layer.activate_past_recording(recurrent_states_to_keep=drafts)
            elif _can_record(layer):
                layer.activate_past_recording()

    def commit(self, rows: int, kept: int) -> None:
        """Keeps the first `kept` of the last pass's `rows` tokens."""
        if not 1 <= kept <= rows:
            raise ValueError(f"cannot keep {kept} of a pass's {rows} tokens: the anchor always stays")
        self.length += kept
        if not self._recording:
            return
        for layer in self.states.layers:
            if _is_recurrent(layer):
                _check_history(layer, rows)
            # A recording layer needs the call even when nothing goes. To an old plain one, 0 means "empty".
            if kept < rows or _can_record(layer):
                layer.crop(kept - rows)
        lengths = (layer.get_seq_length() for layer in self.states.layers if hasattr(layer, "get_seq_length"))
        held = max(map(int, lengths), default=0)
        if held != self.length:
            refuse_target(f"its cache holds {held} tokens after a rollback to {self.length}")


def _is_recurrent(layer: Any) -> bool:
    return hasattr(layer, "recurrent_states")


def _can_crop(layer: Any) -> bool:
    """A model's own layer class holds extra state, which an inherited crop would leave behind."""
    known = type(layer).__module__ == DynamicLayer.__module__ or "crop" in vars(type(layer))
    return known and getattr(layer, "is_croppable", hasattr(layer, "crop"))


def _can_record(layer: Any, option: str | None = None) -> bool:
    method = getattr(layer, "activate_past_recording", None)
    return method is not None and (option is None or option in inspect.signature(method).parameters)


def _check_history(layer: Any, rows: int) -> None:
    """crop counts back through these states, so there must be one from before each row."""
    for index, history in layer.recurrent_states_history.items():
        if layer.is_recurrent_states_initialized[index] and len(history) != rows:
            refuse_target(f"a recurrent layer recorded {len(history)} states in a pass of {rows} tokens")


def refuse_target(reason: str) -> NoReturn:
    raise ValueError(
        f"transformers {transformers.__version__} cannot verify drafts on this target: "
        f"{reason}. Decode it without a drafter"
    )
