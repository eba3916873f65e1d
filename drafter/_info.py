from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DrafterInfo:
    """What an engine must know to feed a drafter, and what tells one drafter from another."""

    family: str
    identity: str
    """A hash of the weights, in hex. It doesn't depend on sharding or location."""
    target: str | None
    """The model it was trained for, if the checkpoint names one."""
    hidden_size: int
    vocab_size: int
    tap_layers: tuple[int, ...]
    """The target layers that the taps enter, in the order in which they are joined."""
    target_layers: int
    block_size: int
    window: int
    max_model_len: int
    slots: int
    device: str
    dtype: str
    kv_format: str
    backend: str

    @property
    def tap_width(self) -> int:
        return len(self.tap_layers) * self.hidden_size
