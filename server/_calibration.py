"""A calibration file: one temperature for each draft position, tied to a drafter. See docs/report.md."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..client._keys import PathLike

VERSION = 1
LEAST_TEMPERATURE, MOST_TEMPERATURE = 0.05, 20.0
_MOST_BYTES = 1 << 20  # so that a log given by mistake is not read whole


@dataclass(frozen=True)
class Calibration:
    drafter: str  # its identity
    temperatures: tuple[float, ...]

    def check_drafter(self, identity: str) -> None:
        if identity != self.drafter:
            raise ValueError(
                f"the calibration was fitted for drafter {self.drafter[:12]!r}, not for {identity[:12]!r}; "
                "fit another with `dspark calibrate`"
            )

    def to_json(self) -> dict[str, Any]:
        return {"format_version": VERSION, "drafter": self.drafter, "temperatures": list(self.temperatures)}


def are_temperatures(values: Any) -> bool:
    return type(values) is list and all(
        type(value) in (int, float) and LEAST_TEMPERATURE <= value <= MOST_TEMPERATURE for value in values
    )


def read_calibration(path: PathLike) -> Calibration:
    try:
        with Path(path).open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
    except OSError as error:
        raise OSError(f"cannot read the calibration {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a calibration file: it is not one JSON object ({error})") from None
    version = content.get("format_version") if type(content) is dict else None
    if type(version) not in (int, float) or version < 1:
        raise ValueError(f"{path} is not a calibration file: it has no format_version number")
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}, and this release reads {VERSION}; upgrade it")
    drafter, temperatures = content.get("drafter"), content.get("temperatures")
    if type(drafter) is not str or not drafter.strip():
        raise ValueError(f"{path} does not give its drafter's identity as `drafter`")
    if not temperatures or not are_temperatures(temperatures):
        raise ValueError(
            f"{path}: `temperatures` must list numbers from {LEAST_TEMPERATURE:g} to {MOST_TEMPERATURE:g}"
        )
    return Calibration(drafter.strip().lower(), tuple(map(float, temperatures)))


def calibrate(confidences: list[float], temperatures: Sequence[float]) -> None:
    """Divides each confidence's logit by its position's temperature, in place. Later positions stay."""
    for index, (chance, temperature) in enumerate(zip(confidences, temperatures, strict=False)):
        yes, no = chance ** (1 / temperature), (1 - chance) ** (1 / temperature)
        confidences[index] = yes / (yes + no)
