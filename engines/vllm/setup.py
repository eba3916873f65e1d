"""The user's options, and what start-up settles for the life of the engine."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from ...client import ServerInfo
from ...protocol.info import PREFIX_CACHE
from ..fit import TargetShape, served_drafts
from ..options import EngineOptions, Text, Wait


@dataclass(frozen=True, kw_only=True)
class Options(EngineOptions):
    """`speculator_options` in vLLM's speculative config."""

    PLACE = "speculator_options"

    startup_timeout: Annotated[Wait | None, "a positive number of seconds"] = None
    drafter: Annotated[Text | None, "a JSON file's path, as a string"] = None
    prefix_cache: Annotated[bool | None, "true or false"] = None

    def shares_prefixes(self, has_connector: bool) -> bool:
        """A KV connector loads hits into blocks whose ids were other salts', which would mix scopes."""
        return not has_connector if self.prefix_cache is None else self.prefix_cache


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What vLLM compiles into its graphs and buffers, so that no later handshake can change it."""

    target: TargetShape
    layers: tuple[int, ...]  # vLLM's auxiliary state n is the one entering layer n, as a tap is
    num_drafts: int
    name: str | None = None  # the target's
    max_model_len: int = sys.maxsize
    window: int | None = None  # the drafter's, which only the launcher needs
    true_rows: int = sys.maxsize  # at a prefill chunk's end; DeepSeek-V4.1 leaves earlier taps zero
    shares_prefixes: bool = False  # whether steps carry tokens, for the sidecar's cache
    is_recorded: bool = False
    temperature_scale: float = 0.0  # from a request's temperature to its drafts'; 0 drafts greedily

    def check(self, info: ServerInfo) -> None:
        """Raises ValueError unless this drafter can serve the engine."""
        self.target.check(info)
        if not set(info.tap_layers) <= set(self.layers):
            raise ValueError(
                f"the drafter taps layers {list(info.tap_layers)}, "
                f"and vLLM was started for one that taps {list(self.layers)}"
            )
        self.check_drafts(served_drafts(info))

    def check_drafts(self, served: int) -> None:
        if self.num_drafts > served:
            raise ValueError(f"num_speculative_tokens is {self.num_drafts}, and the sidecar drafts {served}")

    def order(self, info: ServerInfo) -> list[int]:
        """Where each of the drafter's layers is among vLLM's states."""
        return [self.layers.index(layer) for layer in info.tap_layers]

    def rows(self, info: ServerInfo) -> int:
        """How many of a prompt's last rows to fetch. A cache wants all, and so does a trace."""
        if self.is_recorded or (self.shares_prefixes and PREFIX_CACHE in info.features):
            return min(info.max_model_len, self.true_rows)
        return min(info.window, self.true_rows)

    def check_taps(self, taps: Sequence[Any] | None) -> None:
        """vLLM's models pass over a layer that they cannot tap, without an error."""
        shapes = [tuple(tap.shape[1:]) for tap in taps or ()]
        if shapes != [(self.target.hidden_size,)] * len(self.layers):
            raise ValueError(
                f"the drafter needs a state of {self.target.hidden_size} values from each of the layers "
                f"{list(self.layers)}, and this model gives states of shapes {shapes}"
            )
