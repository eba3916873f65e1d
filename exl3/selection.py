"""Picks the matrix back end for a device."""

import logging
import os
from importlib import import_module

import torch

from .backends.reference import ReferenceBackend
from .interface import Backend
from .tuning import Tuner, tuner_for

CHOICES = ("auto", "reference", "native", "triton", "exllamav3")


def select_backend(
    device: torch.device | str, dtype: torch.dtype, choice: str = "auto", tuner: Tuner | None = None
) -> Backend:
    """`auto` is native on a CPU. On CUDA it is triton, but for products where a built exllamav3 is faster.

    `tuner` measures which those are. Without one, only earlier measurements count.
    """
    device = torch.device(device)
    if choice not in CHOICES:
        raise ValueError(f"unknown EXL3 back end {choice!r}; choose from {', '.join(CHOICES)}")
    if choice == "auto":
        choice = {"cuda": "triton", "cpu": "native"}.get(device.type, "reference")
        if choice == "triton" and (theirs := built_exllamav3(device, dtype)):
            package = import_module(".backends.exllamav3", __package__)
            return package.MeasuredBackend(theirs, device, tuner or tuner_for(device))
    if choice == "reference":
        return ReferenceBackend(device, dtype)
    _check_device(choice, device)
    if choice == "native":
        return import_module(".backends.native", __package__).NativeBackend(dtype)
    if choice == "triton":
        return import_module(".backends.triton", __package__).TritonBackend(device, dtype)
    return import_module(".backends.exllamav3", __package__).Exllamav3Backend(device, dtype)


def built_exllamav3(device: torch.device, dtype: torch.dtype) -> Backend | None:
    """That back end, if it needs no build, works on this card, and has kernels for this dtype."""
    if dtype == torch.float32:
        return None
    package = import_module(".backends.exllamav3", __package__)
    try:
        return package.Exllamav3Backend(device, dtype) if package.extension_is_built() else None
    except ValueError as error:
        logging.getLogger("dspark.exl3").warning("using the triton back end: %s", error)
        return None


def _check_device(choice: str, device: torch.device) -> None:
    interpreted = choice == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    needed = "cpu" if choice == "native" else "cuda"
    if device.type != needed and not (interpreted and device.type == "cpu"):
        raise ValueError(f"the {choice} back end needs a {needed} device, not {device}")
