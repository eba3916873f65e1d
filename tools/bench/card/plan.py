"""What is measured, in which order, and with how much time. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

Row = dict[str, Any]


class SkippedError(Exception):
    """This machine lacks what a part needs, which is no failure."""


class Part(NamedTuple):
    """`function` is "module:name". It takes the device, the form and `arguments`, and yields rows."""

    name: str
    share: int  # of the time that is left when it starts, as against the parts still to come
    function: str
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Form:
    drafters: dict[str, str]  # a part's name, and its synthetic weights
    batch_sizes: tuple[int, ...]
    few_batch_sizes: tuple[int, ...]  # of those, for everything but the greedy rounds
    seconds: float  # for each timing
    tune_seconds: float
    anchors: int  # of each recorded passage
    round_trips: int


FULL = Form(
    drafters={"v41": "v41", "dense": "qwen3-8b-native", "dense-exl3": "qwen3-8b"},
    batch_sizes=(1, 2, 4, 8, 16, 32),
    few_batch_sizes=(1, 4, 16),
    seconds=1.0,
    tune_seconds=15.0,
    anchors=80,
    round_trips=200,
)
SHORT = Form(
    drafters={"v41": "tiny", "dense": "tiny-dense-native", "dense-exl3": "tiny-dense"},
    batch_sizes=(1, 2),
    few_batch_sizes=(1, 2),
    seconds=0.0,
    tune_seconds=2.0,
    anchors=4,
    round_trips=5,
)

MACHINE = Part("machine", 0, f"{__package__}.checks:machine")
PARTS = (
    Part("compile", 17, f"{__package__}.checks:compile_kernels"),
    Part("doctor", 12, f"{__package__}.checks:doctor"),
    Part("text", 5, f"{__package__}.checks:real_text"),
    Part("v41", 10, f"{__package__}.rounds:rounds", ("v41",)),
    Part("dense", 9, f"{__package__}.rounds:rounds", ("dense",)),
    Part("dense-exl3", 8, f"{__package__}.rounds:rounds", ("dense-exl3",)),
    Part("server", 7, f"{__package__}.serving:round_trips"),
    Part("cublas", 8, f"{__package__}.products:beside_cublas"),
    Part("exllamav3", 6, f"{__package__}.products:beside_exllamav3"),
    Part("v41-tuned", 8, f"{__package__}.rounds:tuned_rounds", ("v41",)),
    Part("dense-tuned", 8, f"{__package__}.rounds:tuned_rounds", ("dense",)),
)
