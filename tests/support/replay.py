"""Makes a CPU drafter replay recorded steps, as a CUDA one replays graphs."""

from unittest import mock

from dspark.drafter import drafter as drafter_module
from dspark.drafter.checks.recorder import record


def capture_with_recorder(drafter, **sizes):
    """`drafter.capture(**sizes)`, with the recorder in place of CUDA graphs."""
    with mock.patch.object(drafter_module, "capturer_for", return_value=record):
        drafter.capture(**sizes)
    return drafter
