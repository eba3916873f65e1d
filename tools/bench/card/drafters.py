"""The drafters that the parts measure, as a server would load them."""

from importlib import import_module

import torch

from ....drafter import Drafter
from ....drafter.checkpoint.weights import Weights
from ....drafter.loading import backend_and_dtype
from ....exl3.tuning import Tuner, tuner_for


def use_device(name: str) -> torch.device:
    """CUDA events and graphs go to the current device."""
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def our_backend(device: torch.device) -> str:
    """Never exllamav3, which has a part of its own. A checkout that was never built has no CPU kernels."""
    if device.type == "cuda":
        return "triton"
    try:
        import_module("....exl3.backends.native", __package__)
    except ImportError:
        return "reference"
    return "native"


def captured_drafter(
    weights: Weights, device: torch.device, batch_sizes: tuple[int, ...], tuner: Tuner | None = None
) -> Drafter:
    """Without a tuner it has the default launches, whatever earlier tuning chose, so that runs compare."""
    backend, dtype = backend_and_dtype(device, None, our_backend(device))
    tuner = tuner or tuner_for(device, afresh=True)
    drafter = Drafter(weights, backend, device, dtype, slots=max(batch_sizes), tuner=tuner)
    capture_rounds(drafter, batch_sizes)
    return drafter


def capture_rounds(drafter: Drafter, batch_sizes: tuple[int, ...]) -> None:
    drafter.capture(batch_sizes, [drafter.info.block_size], insert_rows=[128], sampled=True)
