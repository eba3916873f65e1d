"""Finds the rounds that were read before: in a backup, a joined file, or a whole log beside its parts.

Any copy holds an unbroken stretch of each run's rounds. So it is enough to remember how each stretch begins
and how long it is, and memory doesn't grow with the rounds.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...engines.log.schema import Line, RoundLine, RunLine

_COMPARED_ROUNDS = 64  # a stretch that begins with so many equal rounds is the same one

_Key = tuple[Any, ...]


@dataclass(slots=True)
class _Stretch:
    file: int
    opening: list[int] = field(default_factory=list)  # hashes of its first rounds
    length: int = 0


@dataclass(slots=True)
class _Place:
    """Where the file being read is in one run."""

    stretch: _Stretch
    index: int = 0
    is_after_heading: bool = False
    is_rereading: bool = False  # its latest round was a repeat

    @property
    def is_repeating(self) -> bool:
        return self.index < self.stretch.length


class Repeats:
    def __init__(self) -> None:
        self._stretches: dict[_Key, _Stretch | None] = {}  # by first round; None until that is read
        self._file = 0

    def expect(self, opening: Iterable[Line]) -> None:
        """Takes the first lines of a file to come, which may begin in the middle of an earlier one."""
        runs = set()
        for line in opening:
            if isinstance(line, RoundLine) and line.run not in runs:
                runs.add(line.run)
                self._stretches.setdefault(_key(line), None)

    def once(self, lines: Iterable[Line], on_repeat: Callable[[], None]) -> Iterator[Line]:
        """The lines of one file, without those that repeat."""
        self._file += 1
        places: dict[str, _Place] = {}
        for line in lines:
            place = places.get(line.run)
            if isinstance(line, RoundLine):
                key = _key(line)
                if place is None or key in self._stretches:
                    place = places[line.run] = self._find_place(key, place)
                if self._is_new(key, place):
                    yield line
                else:
                    on_repeat()
            elif isinstance(line, RunLine):
                if place:
                    place.is_after_heading = True
                yield line
            elif not (place and place.is_repeating):
                yield line

    def _find_place(self, key: _Key, place: _Place | None) -> _Place:
        stretch = self._stretches.get(key)
        if stretch is None:
            stretch = self._stretches[key] = _Stretch(self._file)
        elif place and not place.is_after_heading:
            is_within = place.stretch is stretch and place.is_repeating
            if is_within or (stretch.file == self._file and not place.is_rereading):
                return place  # an equal round in one file is a request's name in use again
        return _Place(stretch, is_rereading=stretch.length > 0)

    def _is_new(self, key: _Key, place: _Place) -> bool:
        stretch, index = place.stretch, place.index
        place.is_after_heading = False
        if index < len(stretch.opening) and stretch.opening[index] != hash(key):  # it only began alike
            stretch, index = _Stretch(self._file), 0
            place.stretch = stretch
        place.index = index + 1
        if index < stretch.length:
            return False
        stretch.length += 1
        place.is_rereading = False
        if index < _COMPARED_ROUNDS:
            stretch.opening.append(hash(key))
        return True


def _key(line: RoundLine) -> _Key:
    return (
        line.run,
        line.request,
        line.position,
        line.status,
        line.latency,
        line.accepted,
        line.confidences[:1],
    )
