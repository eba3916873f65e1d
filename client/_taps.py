"""Turns a caller's taps into bytes that the client owns, without importing torch."""

import sys
from operator import index
from typing import Any, NamedTuple

import numpy as np

from ._protocol import TAP_FORMATS, TapFormat


class Rows(NamedTuple):
    """Consecutive tap rows. `bits` is [rows, width] in `format.bits`, and is never written to again."""

    position: int
    bits: np.ndarray
    format: TapFormat

    @property
    def stop(self) -> int:
        return self.position + len(self.bits)


def whole_number(value: Any, name: str) -> int:
    if not isinstance(value, bool):
        try:
            return index(value)
        except TypeError:
            pass
    raise ValueError(f"{name} must be an integer, not {value!r}")


def copy_rows(taps: Any, position: int, *, width: int | None, max_rows: int) -> Rows:
    """Copies the last `max_rows` rows. A tensor is cut first, so that only those leave its device."""
    position = whole_number(position, "position")
    if position < 0:
        raise ValueError(f"position must not be negative, but is {position}")
    rows, found_width = tap_shape(taps)
    if width is not None and found_width != width:
        raise ValueError(f"taps are {found_width} wide, but the drafter takes rows of {width}")
    if rows > max_rows:
        position += rows - max_rows
        taps = taps[rows - max_rows :]
    array, format = _copy_array(taps) if isinstance(taps, np.ndarray) else _copy_tensor(taps)
    return Rows(position, array.view(format.bits), format)


def tap_shape(taps: Any) -> tuple[int, int]:
    torch = sys.modules.get("torch")
    if not isinstance(taps, np.ndarray) and (torch is None or not isinstance(taps, torch.Tensor)):
        raise ValueError(f"taps must be a numpy array or a torch tensor, not {type(taps).__name__}")
    shape = taps.shape
    if len(shape) != 2 or not shape[1]:
        raise ValueError(f"taps must be [rows, width], not {list(shape)}")
    return shape[0], shape[1]


def _copy_array(taps: np.ndarray) -> tuple[np.ndarray, TapFormat]:
    if taps.dtype.kind == "f" and taps.itemsize == 2 and taps.dtype.char == "e":
        return np.array(taps, "<f2", order="C"), TAP_FORMATS["float16"]
    if taps.dtype.kind == "f" and taps.itemsize == 4:
        return np.array(taps, "<f4", order="C"), TAP_FORMATS["float32"]
    if taps.dtype.name == "bfloat16":  # from ml_dtypes
        return np.array(taps, order="C"), TAP_FORMATS["bfloat16"]
    if taps.dtype.kind == "f":
        with np.errstate(over="ignore"):  # what overflows is reported as bad taps
            return np.array(taps, "<f4", order="C"), TAP_FORMATS["float32"]
    raise ValueError(f"taps must hold floats, not {taps.dtype}")


def _copy_tensor(taps: Any) -> tuple[np.ndarray, TapFormat]:
    torch = sys.modules["torch"]
    if not taps.is_floating_point():
        raise ValueError(f"taps must hold floats, not {taps.dtype}")
    if taps.requires_grad:
        taps = taps.detach()
    if taps.dtype == torch.bfloat16:
        array, format = taps.view(torch.int16), TAP_FORMATS["bfloat16"]
    elif taps.dtype == torch.float16:
        array, format = taps, TAP_FORMATS["float16"]
    else:
        array, format = taps.float(), TAP_FORMATS["float32"]
    if array.is_cpu:
        return array.numpy().copy(), format
    return array.contiguous().cpu().numpy(), format
