"""Checks on a caller's arguments. They run on the host, since a device assert would end every request."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..protocol.arguments import whole_number

Indices = Tensor | np.ndarray | Sequence[int]
Taps = Tensor | Sequence[Tensor]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def whole_numbers(name: str, values: Any, least: int, greatest: int, count: int | None = None) -> list[int]:
    try:
        items: Iterable[Any] = values.tolist() if hasattr(values, "tolist") else values
        numbers = [operator.index(item) for item in items]
    except TypeError:
        raise ValueError(f"{name} must be a flat sequence of whole numbers") from None
    if count is not None and len(numbers) != count:
        raise ValueError(f"{name} has {len(numbers)} entries; expected {count}")
    for extreme in (min(numbers, default=least), max(numbers, default=least)):
        whole_number(f"each of {name}", extreme, least, greatest)
    return numbers


def tap_pieces(taps: Taps, width: int) -> list[Tensor]:
    given = [taps] if isinstance(taps, Tensor | np.ndarray) else taps
    if not isinstance(given, Sequence) or not all(isinstance(piece, Tensor | np.ndarray) for piece in given):
        raise ValueError(f"taps must be a tensor or a list of tensors, not this {type(taps).__name__}")
    pieces = [piece.detach() if isinstance(piece, Tensor) else torch.from_numpy(piece) for piece in given]
    for piece in pieces:
        if piece.ndim != 2 or piece.shape[1] != width or not piece.is_floating_point():
            raise ValueError(f"taps must be floats [rows, {width}], not {piece.dtype} {list(piece.shape)}")
    return pieces


def usable_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        cause = "this torch is a CPU build" if torch.version.cuda is None else "check the driver"
        raise ValueError(
            f"there is no {device}: torch sees {torch.cuda.device_count()} CUDA devices; {cause}"
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def activation_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    if dtype is None:
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    if (known := _DTYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise ValueError(f"the dtype must be float32 or bfloat16, not {dtype}")
    return known
