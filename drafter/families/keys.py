"""Reads values from a config.json, and names the key of any that is wrong."""

from collections.abc import Mapping
from typing import Any

from ..errors import CheckpointError

_REQUIRED: Any = object()


class Keys:
    """One JSON object. A key that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._path = path

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, *types: type, default: Any = _REQUIRED) -> Any:
        if key not in self.values:
            if default is _REQUIRED:
                raise self.bad(key, "is missing")
            return default
        value = self.values[key]
        if type(value) not in types:
            raise self.bad(key, f"is {value!r}; expected {' or '.join(kind.__name__ for kind in types)}")
        return value

    def section(self, key: str, *, optional: bool = False) -> "Keys":
        return Keys(self.get(key, dict, default={} if optional else _REQUIRED), f"{self._path}{key}.")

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

    def positive(self, key: str) -> float:
        value = self.get(key, int, float)
        if not 0 < value < 1e300:
            raise self.bad(key, f"is {value}; expected a positive number")
        return float(value)

    def choice(self, key: str, *allowed: Any) -> Any:
        """The first of `allowed` is the default."""
        value = self.values.get(key, allowed[0])
        if value not in allowed:
            raise self.bad(key, f"is {value!r}, and only {' or '.join(map(repr, allowed))} is supported")
        return value

    def require_version(self, key: str, known: int) -> None:
        if (version := self.values.get(key)) != known:
            raise self.bad(
                key, f"is {version!r}, and this release reads only {known}; upgrade dspark-drafter"
            )

    def bad(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"config.json: {self._path}{key} {problem}")
