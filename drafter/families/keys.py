"""Reads values from a config.json, names the key of any that is wrong, and notes which were read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import CheckpointError

_REQUIRED: Any = object()


class Keys:
    """One JSON object. A key that is null counts as absent. Where `is_settled`, copies may disagree."""

    def __init__(self, values: Mapping[str, Any], path: str = "", *, is_settled: bool = False) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._path, self.is_settled = path, is_settled
        self._read: set[str] = set()
        self._sections: dict[str, Keys] = {}

    def __contains__(self, key: str) -> bool:
        return self.find(key) is not None

    def find(self, key: str) -> Any:
        self._read.add(key)
        return self.values.get(key)

    def path_of(self, key: str) -> str:
        return self._path + key

    def unread(self) -> Iterator[str]:
        """The paths of the keys that nothing asked for, here and in the sections that were opened."""
        for key in self.values:
            if key in self._sections:
                yield from self._sections[key].unread()
            elif key not in self._read:
                yield self.path_of(key)

    def get(self, key: str, *types: type, default: Any = _REQUIRED) -> Any:
        if (value := self.find(key)) is None:
            if default is _REQUIRED:
                raise self.bad(key, "is missing")
            return default
        if type(value) not in types:
            raise self.bad(key, f"is {value!r}; expected {' or '.join(kind.__name__ for kind in types)}")
        return value

    def section(self, key: str, *, optional: bool = False) -> "Keys":
        values = self.get(key, dict, default={} if optional else _REQUIRED)
        section = Keys(values, f"{self.path_of(key)}.", is_settled=self.is_settled)
        return self._sections.setdefault(key, section)

    def integer(self, key: str, least: int, greatest: int, default: int = _REQUIRED) -> int:
        value = self.get(key, int, float, default=default)
        if not least <= value <= greatest or value != int(value):
            raise self.bad(key, f"is {value}; expected a whole number from {least} to {greatest}")
        return int(value)

    def integers(self, key: str, least: int, greatest: int) -> tuple[int, ...]:
        values = self.get(key, list)
        if not values or any(type(value) is not int or not least <= value <= greatest for value in values):
            raise self.bad(key, f"must list whole numbers from {least} to {greatest}, not {values}")
        return tuple(values)

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        value = self.get(key, int, float, default=default)
        if not 0 < value < 1e300:
            raise self.bad(key, f"is {value}; expected a positive number")
        return float(value)

    def choice(self, key: str, *allowed: Any) -> Any:
        """The first of `allowed` is the default."""
        value = allowed[0] if (found := self.find(key)) is None else found
        if value not in allowed:
            raise self.bad(key, f"is {value!r}, and only {' or '.join(map(repr, allowed))} is supported")
        return value

    def require_version(self, key: str, known: int) -> None:
        if (version := self.find(key)) != known:
            raise self.bad(
                key, f"is {version!r}, and this release reads only {known}; upgrade dspark-drafter"
            )

    def bad(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"config.json: {self.path_of(key)} {problem}")


class Spelling(NamedTuple):
    name: str
    convert: Callable[[Any], Any] = lambda value: value  # to the terms of the setting's first name


class Settings(Keys):
    """Several sections read as one, each setting under all its names. Copies of a setting must agree.

    `spellings` leads from a name to all those of its setting. `implied` stands in for what none has.
    """

    def __init__(
        self,
        sections: Sequence[Keys],
        spellings: Mapping[str, Sequence[Spelling]],
        implied: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(implied or {}, is_settled=sections[0].is_settled)
        self.sections, self._spellings = sections, spellings

    def find(self, key: str) -> Any:
        copies = [(home.path_of(name), convert(home.find(name))) for home, name, convert in self._homes(key)]
        for path, value in copies[1:]:
            if value != copies[0][1] and not self.is_settled:
                raise CheckpointError(f"config.json: {copies[0][0]} and {path} disagree; keep one of them")
        return copies[0][1] if copies else self.values.get(key)

    def path_of(self, key: str) -> str:
        return next((home.path_of(name) for home, name, _ in self._homes(key)), key)

    def paths_of(self, key: str) -> list[str]:
        return [home.path_of(name) for home, name, _ in self._homes(key)]

    def section(self, key: str, *, optional: bool = False) -> Keys:
        self.find(key)
        return next((home for home, _, _ in self._homes(key)), self.sections[-1]).section(
            key, optional=optional
        )

    def _homes(self, key: str) -> Iterator[tuple[Keys, str, Callable[[Any], Any]]]:
        for section in self.sections:
            for name, convert in self._spellings.get(key, [Spelling(key)]):
                if name in section.values:
                    yield section, name, convert
