"""Turns a caller's taps into bytes that the client owns, without importing torch."""

import sys
from typing import Any

import numpy as np
import zmq

from ..protocol.arguments import whole_number
from ..protocol.taps import TAP_FORMATS, TapFormat

_BFLOAT16, _FLOAT16, _FLOAT32 = TAP_FORMATS["bfloat16"], TAP_FORMATS["float16"], TAP_FORMATS["float32"]


class Rows:
    """Consecutive tap rows. `bits` is [rows, width] in `format.bits`, and is never written to again.

    `frame` is what to send for them. If libzmq owns the memory, sending copies nothing.
    """

    __slots__ = ("bits", "format", "frame", "position", "stop")

    def __init__(self, position: int, bits: np.ndarray, format: TapFormat, frame: Any = None) -> None:
        self.position, self.stop = position, position + len(bits)
        self.bits, self.format = bits, format
        self.frame = bits if frame is None else frame


def copy_rows(taps: Any, position: int, width: int | None, max_rows: int) -> Rows:
    """Copies the last `max_rows` rows. A tensor is cut first, so that only those leave its device."""
    if type(position) is not int or position < 0:
        position = whole_number("position", position, 0)
    rows, found_width = tap_shape(taps)
    if found_width != width and width is not None:
        raise ValueError(f"taps are {found_width} wide, but the drafter takes rows of {width}")
    if rows > max_rows:
        position += rows - max_rows
        taps, rows = taps[rows - max_rows :], max_rows
    array, format = _view_array(taps) if isinstance(taps, np.ndarray) else _view_tensor(taps)
    if not rows:
        return Rows(position, np.empty((0, found_width), format.bits), format)
    frame: Any = zmq.Frame(np.ascontiguousarray(array), copy=True)
    return Rows(position, np.ndarray((rows, found_width), format.bits, frame), format, frame)


def tap_shape(taps: Any) -> tuple[int, int]:
    torch = sys.modules.get("torch")
    if not isinstance(taps, np.ndarray) and (torch is None or not isinstance(taps, torch.Tensor)):
        raise ValueError(f"taps must be a numpy array or a torch tensor, not {type(taps).__name__}")
    shape = taps.shape
    if len(shape) != 2 or not shape[1]:
        raise ValueError(f"taps must be [rows, width], not {list(shape)}")
    return shape[0], shape[1]


def _view_array(taps: np.ndarray) -> tuple[np.ndarray, TapFormat]:
    if taps.dtype.char == "f":
        return taps.astype("<f4", copy=False), _FLOAT32
    if taps.dtype.name == "bfloat16":  # from ml_dtypes
        return taps.view(np.uint16), _BFLOAT16
    if taps.dtype.char == "e":
        return taps.astype("<f2", copy=False), _FLOAT16
    if taps.dtype.kind != "f":
        raise ValueError(f"taps must hold floats, not {taps.dtype}")
    with np.errstate(over="ignore"):  # what overflows is reported as bad taps
        return taps.astype("<f4"), _FLOAT32


def _view_tensor(taps: Any) -> tuple[np.ndarray, TapFormat]:
    torch, dtype = sys.modules["torch"], taps.dtype
    if dtype is torch.bfloat16:
        taps, format = taps.view(torch.int16), _BFLOAT16
    elif dtype is torch.float16:
        format = _FLOAT16
    elif dtype.is_floating_point:
        taps, format = taps.float(), _FLOAT32
    else:
        raise ValueError(f"taps must hold floats, not {dtype}")
    return (taps.numpy() if taps.is_cpu and not taps.requires_grad else taps.numpy(force=True)), format
