"""The user's options for a generator's sidecar."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from ..options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class Options(EngineOptions):
    PLACE = "sidecar"

    prefix_cache: Annotated[bool, "true or false"] = True
    threshold: Annotated[Annotated[float, Meta(ge=0, le=1)], "a chance from 0 to 1"] = 0.05
