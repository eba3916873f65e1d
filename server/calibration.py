"""A calibration file: a temperature and a bias for each draft position, tied to one drafter."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import exp
from pathlib import Path
from typing import Any

from ..protocol.info import LEAST_TEMPERATURE, MOST_BIAS, MOST_TEMPERATURE
from ..protocol.keys import PathLike

VERSION = 1
_MOST_BYTES = 1 << 20  # so that a log given by mistake is not read whole


@dataclass(frozen=True)
class Calibration:
    drafter: str  # its identity
    temperatures: tuple[float, ...]
    biases: tuple[float, ...]  # as many

    def check_drafter(self, identity: str) -> None:
        if identity != self.drafter:
            raise ValueError(
                f"the calibration was fitted for drafter {self.drafter[:12]!r}, not for {identity[:12]!r}; "
                "fit another with `dspark calibrate`"
            )

    def to_json(self) -> dict[str, Any]:
        return {"format_version": VERSION, **asdict(self)}


def read_calibration(path: PathLike) -> Calibration:
    try:
        with Path(path).open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
    except OSError as error:
        raise OSError(f"cannot read the calibration {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a calibration file: it is not one JSON object ({error})") from None
    version = content.get("format_version") if type(content) is dict else None
    if not isinstance(version, int | float) or version < 1:
        raise ValueError(f"{path} is not a calibration file: it has no format_version number")
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}, and this release reads {VERSION}; upgrade it")
    drafter, temperatures = content.get("drafter"), content.get("temperatures")
    if type(drafter) is not str or not drafter.strip():
        raise ValueError(f"{path} does not give its drafter's identity as `drafter`")
    if not _all_within(temperatures, LEAST_TEMPERATURE, MOST_TEMPERATURE):
        raise ValueError(
            f"{path}: `temperatures` must list numbers from {LEAST_TEMPERATURE:g} to {MOST_TEMPERATURE:g}"
        )
    biases = content.get("biases")
    if not _all_within(biases, -MOST_BIAS, MOST_BIAS) or len(biases) != len(temperatures):
        raise ValueError(f"{path}: `biases` must list a number within ±{MOST_BIAS:g} for each temperature")
    return Calibration(drafter.strip().lower(), tuple(map(float, temperatures)), tuple(map(float, biases)))


def calibrate(confidences: list[float], temperatures: Sequence[float], biases: Sequence[float]) -> None:
    """In place, each becomes sigmoid(logit / temperature + bias). As odds, 0 and 1 need no special case."""
    for index, (chance, temperature, bias) in enumerate(zip(confidences, temperatures, biases, strict=False)):
        yes, no = chance ** (1 / temperature) * exp(bias), (1 - chance) ** (1 / temperature)
        confidences[index] = yes / (yes + no)


def _all_within(values: Any, least: float, most: float) -> bool:
    is_filled_list = type(values) is list and len(values) > 0
    return is_filled_list and all(type(value) in (int, float) and least <= value <= most for value in values)
