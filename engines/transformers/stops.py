"""Where an answer ends."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from .chat import after_answer
from .text import UNFINISHED


@dataclass(frozen=True)
class Stops:
    ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    tokenizer: Any = None

    def __post_init__(self) -> None:
        if not all(isinstance(each, str) and each for each in self.strings):
            raise ValueError(f"a stop string must be text and not empty, and these are {list(self.strings)}")
        if self.strings and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and the engine has none")

    def end(self, *pieces: Sequence[int]) -> bool:
        """Whether the joined pieces end in a stop id, or their last token completes a stop string."""
        if (is_stop_id := pieces[-1][-1] in self.ids) or not self.strings:
            return is_stop_id
        # A token is at least a byte. The first of them may lose its leading space.
        reach = max(len(each.encode(errors="replace")) for each in self.strings) + 1
        tail = [token_id for piece in pieces for token_id in piece[-reach:]][-reach:]
        before, text = self.tokenizer.batch_decode([tail[:-1], tail], clean_up_tokenization_spaces=False)
        known = len(before.rstrip(UNFINISHED))
        return any(each in text[max(known + 1 - len(each), 0) :] for each in self.strings)


def id_set(ids: int | Iterable[int] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else () if ids is None else map(int, ids))


def string_tuple(strings: str | Iterable[str] | None) -> tuple[str, ...]:
    return (strings,) if isinstance(strings, str) else tuple(strings or ())


def default_stop_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """The generation config's, and the chat template's end of turn, which many configs leave out."""
    configured = id_set(model.generation_config.eos_token_id)
    if tokenizer is None or not (closing := after_answer(tokenizer).lstrip()):
        return configured
    special = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    marks = list(takewhile(special.__contains__, tokenizer.encode(closing, add_special_tokens=False)))
    # Some templates close a turn with several, and the config then says which one is the end.
    return configured.union(marks[:1]) if configured.isdisjoint(marks) else configured
