from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DrafterInfo:
    """What an engine must know to feed a drafter, and what tells one drafter from another."""

    family: str
    """deepseek_v41, deepseek_v4 or dense."""
    identity: str
    """A hash of the weights, in hex. It doesn't depend on sharding or location."""
    target: str | None
    """The model it was trained for, if the checkpoint names one."""
    hidden_size: int
    vocab_size: int
    tap_layers: tuple[int, ...]
    """The target layers that the taps enter, in the order in which they are joined."""
    target_layers: int | None
    """None if the checkpoint doesn't say, and its target was not opened."""
    block_size: int
    """The trained block's rows."""
    first_draft_row: int = 0
    """1 where the anchor's own row predicts nothing, so that a block has one draft fewer than it has rows."""
    window: int
    """The context rows that a slot keeps."""
    window_is_limit: bool = False
    """Whether the drafter would use older rows too, if its window held them."""
    max_model_len: int
    slots: int
    device: str
    dtype: str
    kv_format: str
    backend: str

    @property
    def tap_width(self) -> int:
        return len(self.tap_layers) * self.hidden_size
