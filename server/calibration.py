"""A calibration file: a temperature and a bias for each draft position, tied to one drafter."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from math import exp
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..protocol.info import LEAST_TEMPERATURE, MOST_BIAS, MOST_TEMPERATURE
from ..protocol.reading import MIB, PathLike, failure, read_json
from ..protocol.writing import Output

VERSION = 1
CALIBRATION_FILE = Output.json_with("a calibration file", "format_version", "drafter", "temperatures")
_MOST_BYTES = MIB


@dataclass(frozen=True)
class Calibration:
    drafter: Annotated[str, Meta(pattern=r"\S")]  # its identity
    temperatures: tuple[Annotated[float, Meta(ge=LEAST_TEMPERATURE, le=MOST_TEMPERATURE)], ...]
    biases: tuple[Annotated[float, Meta(ge=-MOST_BIAS, le=MOST_BIAS)], ...]
    fingerprint: str | None = None  # None if its logs had none; it then applies to these weights in any maths

    def __post_init__(self) -> None:
        if not len(self.temperatures) == len(self.biases) > 0:
            raise ValueError("it needs temperatures, and one of its biases for each temperature")

    def check_drafter(self, identity: str, fingerprint: str | None) -> None:
        if identity != self.drafter:
            raise ValueError(
                f"the calibration was fitted for drafter {self.drafter[:12]!r}, not for {identity[:12]!r}; "
                "fit another with `dspark calibrate`"
            )
        if self.fingerprint and fingerprint and fingerprint != self.fingerprint:
            raise ValueError(
                "the calibration was fitted for these weights under another config or KV format (fingerprint "
                f"{self.fingerprint[:12]!r}, not {fingerprint[:12]!r}); fit another with `dspark calibrate`"
            )

    def to_json(self) -> dict[str, Any]:
        return {"format_version": VERSION, **asdict(self)}


class _Versioned(msgspec.Struct):
    format_version: Annotated[float, Meta(ge=1)]


def read_calibration(path: PathLike) -> Calibration:
    try:
        document = read_json(path, _MOST_BYTES)
        if (version := msgspec.convert(document, _Versioned).format_version) == VERSION:
            stored = msgspec.convert(document, Calibration)
            fingerprint = (stored.fingerprint or "").strip().lower() or None
            return replace(stored, drafter=stored.drafter.strip().lower(), fingerprint=fingerprint)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} is not a calibration file: {error}") from None
    except (OSError, ValueError) as error:
        raise failure(f"read the calibration {path}", error) from None
    raise ValueError(f"{path} has format version {version:g}, and this release reads {VERSION}; upgrade it")


def calibrate(confidences: list[float], temperatures: Sequence[float], biases: Sequence[float]) -> None:
    """In place, each becomes sigmoid(logit / temperature + bias). As odds, 0 and 1 need no special case."""
    for index, (chance, temperature, bias) in enumerate(zip(confidences, temperatures, biases, strict=False)):
        yes, no = chance ** (1 / temperature) * exp(bias), (1 - chance) ** (1 / temperature)
        confidences[index] = yes / (yes + no)
