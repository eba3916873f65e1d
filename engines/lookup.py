"""Drafts copied from a request's own text, and each round's choice between them and the sidecar's."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from .log.records import Reply, shared_length
from .log.schema import DraftSource

DEFAULT_DRAFTS = 5  # a round, where no sidecar has named its block

_SIZES = (8, 4, 2, 1)  # of the n-grams that are indexed
_LONGEST_MATCH = 32  # a longer one says little more, and measuring it must take bounded time
_EVEN_MATCH = 2.0  # the match length after which a copied token is right half of the time
_DOUBT = 0.8  # a drafter that departs from the text is right less often than it thinks, by about this


class Choice(NamedTuple):
    """What a round should verify. A confidence is a draft's chance if those before it hold."""

    source: DraftSource | None = None
    ids: Sequence[int] = ()
    confidences: Sequence[float] = ()


class Lookup:
    """One request's tokens, from its prompt's first to its anchor. Time and memory a token are constant."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self._text = array("q")
        # By an n-gram's hash, the position after its latest occurrence that a token has followed.
        self._followers: dict[int, int] = {}
        self.extend(tokens)

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Iterable[int]) -> None:
        text, known = self._text, len(self._text)
        text.extend(iter(tokens))
        positions = list(range(known, len(text)))  # one int object for all of a position's entries
        for size in _SIZES:
            first = max(known, size)
            grams = zip(*(text[first - back : len(text) - back] for back in range(size, 0, -1)), strict=False)
            self._followers.update(zip(map(hash, grams), positions[first - known :], strict=False))

    def choose(self, reply: Reply, count: int) -> Choice:
        """Up to `count` drafts: the sidecar's, or a copy if more of that is expected to hold."""
        ids, confidences = reply.ids[:count], reply.confidences[:count]
        matched, copy = self._copy(count)
        if not copy:
            return Choice("drafter", ids, confidences) if ids else Choice()
        chances = [_chance(matched + ahead) for ahead in range(count)]
        if not ids:
            return Choice("lookup", copy, chances)
        if reply.candidate_ids:
            # A sampled draft must have no say in whether it is verified. Later confidences depend on it.
            agreed, rival = 0, [confidences[0]] * len(ids)
        else:
            agreed = shared_length(ids, copy)
            rival = [_DOUBT * each for each in confidences[agreed:]]
        if _expected(chances[agreed:]) <= _expected(rival):
            return Choice("drafter", ids, confidences)
        chances[:agreed] = map(max, chances[:agreed], confidences)
        return Choice("lookup", copy, chances)

    def _copy(self, count: int) -> tuple[int, list[int]]:
        """How many of the last tokens occurred earlier, and what followed them there."""
        text = self._text
        for size in _SIZES:
            start = self._followers.get(hash(tuple(text[-size:])))
            if start is None:
                continue
            before = text[max(start - _LONGEST_MATCH, 0) : start]
            matched = shared_length(reversed(before), reversed(text))
            if matched >= size:  # or else two hashes have collided
                # A copy that runs into the text's end goes on as the loop that it has found.
                return matched, list(islice(cycle(text[start : start + count]), count))
        return 0, []


def _chance(matched: int) -> float:
    return matched / (matched + _EVEN_MATCH)


def _expected(chances: Sequence[float]) -> float:
    """How many drafts hold, on average."""
    total = 0.0
    for chance in reversed(chances):
        total = chance * (1 + total)
    return total
