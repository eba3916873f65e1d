"""What an engine's step costs, by the number of drafts that it verifies."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Self

from msgspec import Meta

from ..protocol.reading import MIB, failure, read_json
from ..protocol.writing import Output
from .fields import convert_fields
from .log.schema import Cost, Seconds

_VERSION = 1
_MOST_BYTES = MIB
COST_FILE = Output.json_with("a cost table", "format_version", "verify_seconds")
_Passes = Annotated[Sequence[Cost], Meta(min_length=2)]
_Tokens = Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0)]
_Time = Annotated[Seconds | None, "a number of seconds"]


@dataclass(frozen=True)
class CostTable:
    """`verify_seconds[k]` is one pass of the target over an anchor and k drafts, with sampling and rollback.

    If `batched`, a step's requests share one pass, and k is its rows less one. Otherwise each has a pass of
    its own. `draft_seconds` is the step's call to the sidecar. The rest is for reports: `plain_seconds` is a
    step without speculation, and `context` the length at which all were measured.
    """

    verify_seconds: Annotated[_Passes, "a list of positive times for 0 drafts, 1 draft and so on"]
    draft_seconds: _Time = None
    plain_seconds: _Time = None
    context: Annotated[_Tokens | None, "a number of tokens"] = None
    batched: Annotated[bool, "true or false"] = False

    def __post_init__(self) -> None:
        convert_fields(self)
        object.__setattr__(self, "verify_seconds", tuple(self.verify_seconds))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            stored = read_json(path, _MOST_BYTES)
            if not isinstance(stored, dict) or "format_version" not in stored:
                raise ValueError('it is not an object with a "format_version"')
            if (version := stored["format_version"]) != _VERSION:
                raise ValueError(f"its version is {version!r:.20}, and this release reads {_VERSION}")
            known = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
            return cls(known.pop("verify_seconds", ()), **known)
        except (OSError, ValueError) as error:
            raise failure(f"read the cost table {path}", error) from None

    def save(self, path: str | os.PathLike[str]) -> None:
        text = json.dumps({"format_version": _VERSION, **self.as_fields()}, indent=2)
        COST_FILE.write(path, f"{text}\n")

    def as_fields(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}
