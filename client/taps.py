"""Turns a caller's taps into bytes that the client owns, without importing torch."""

import sys
from collections import deque
from typing import Any

import numpy as np
import zmq
from msgspec import Struct

from ..protocol.taps import TAP_FORMATS, TapFormat

CHUNK_BYTES = 1 << 20  # of a prompt's parts: each is scanned while the cache holds it, and freed by itself
_BFLOAT16, _FLOAT16, _FLOAT32 = TAP_FORMATS["bfloat16"], TAP_FORMATS["float16"], TAP_FORMATS["float32"]
_ARRAY_TYPES: set[type] = set()  # these two remember checks, which would otherwise run for every step
_FORMATS: dict[Any, TapFormat] = {}


class Rows(Struct, eq=False, gc=False):
    """Consecutive tap rows. `bits` is [rows, width] in `format.bits`, and its values never change."""

    position: int
    stop: int
    bits: np.ndarray
    format: TapFormat
    is_borrowed: bool = False  # from the caller, who may change it once the call returns

    def own(self) -> None:
        if self.is_borrowed:
            self.bits, self.is_borrowed = self.bits.copy(), False

    def as_frame(self) -> Any:
        """What to send. Borrowed rows move into libzmq's memory, so that one copy does for both."""
        if not self.is_borrowed:
            return self.bits
        with self.bits.data as source:  # released, since a frame keeps a reference to its source
            frame: Any = zmq.Frame(source, copy=True)
        self.bits, self.is_borrowed = np.ndarray(self.bits.shape, self.format.bits, frame), False
        return frame

    def view(self, start: int, stop: int) -> "Rows":
        """Of those positions, which it must have."""
        return Rows(start, stop, self.bits[start - self.position : stop - self.position], self.format)

    def copy(self, start: int, stop: int) -> "Rows":
        """Of those positions, so that the other rows' memory can go."""
        bits = self.bits[start - self.position : stop - self.position].copy()
        return Rows(start, start + len(bits), bits, self.format)


def drop_oldest(chunks: deque[Rows], size: int, limit: int) -> int:
    """Drops rows below position `limit` until `size` bytes have gone, if so many can. Returns the bytes."""
    dropped = 0
    while dropped < size and chunks and (oldest := chunks[0]).position < limit:
        cut = oldest.position - (dropped - size) // oldest.bits[0].nbytes
        if limit < min(cut, oldest.stop):
            break  # a prompt on its way would be copied again for each piece
        dropped += chunks.popleft().bits.nbytes
        if cut < oldest.stop:
            chunks.appendleft(oldest.copy(cut, oldest.stop))
            dropped -= chunks[0].bits.nbytes
    return dropped


def tap_shape(taps: Any) -> tuple[int, int]:
    if type(taps) not in _ARRAY_TYPES:
        torch = sys.modules.get("torch")
        if not isinstance(taps, np.ndarray) and (torch is None or not isinstance(taps, torch.Tensor)):
            raise ValueError(f"taps must be a numpy array or a torch tensor, not {type(taps).__name__}")
        _ARRAY_TYPES.add(type(taps))
    shape = taps.shape
    if len(shape) != 2 or not shape[1]:
        raise ValueError(f"taps must be [rows, width], not {list(shape)}")
    return shape


def tap_format(taps: Any) -> TapFormat:
    """What they travel as."""
    return _FORMATS.get(taps.dtype) or _FORMATS.setdefault(taps.dtype, _format_of(taps.dtype))


def _format_of(dtype: Any) -> TapFormat:
    is_numpy = isinstance(dtype, np.dtype)
    name = dtype.name if is_numpy else str(dtype).removeprefix("torch.")
    if name in TAP_FORMATS:  # numpy's bfloat16 comes from ml_dtypes
        return TAP_FORMATS[name]
    if not (dtype.kind == "f" if is_numpy else dtype.is_floating_point):
        raise ValueError(f"taps must hold floats, not {dtype}")
    return _FLOAT32


def view_rows(taps: Any, position: int, format: TapFormat) -> Rows:
    """Of at least one row. They may still be in the caller's memory, until `own` is called."""
    array = _view_array(taps, format) if isinstance(taps, np.ndarray) else _view_tensor(taps, format)
    bits = np.ascontiguousarray(array)
    return Rows(
        position, position + len(bits), bits if format is _BFLOAT16 else bits.view(format.bits), format, True
    )


def _view_array(taps: np.ndarray, format: TapFormat) -> np.ndarray:
    if format is _BFLOAT16:
        return taps.view(np.uint16)
    if taps.itemsize == format.itemsize:
        return taps.astype("<f2" if format is _FLOAT16 else "<f4", copy=False)
    with np.errstate(over="ignore"):  # what overflows is reported as bad taps
        return taps.astype("<f4")


def _view_tensor(taps: Any, format: TapFormat) -> np.ndarray:
    if format is _BFLOAT16:
        taps = taps.view(sys.modules["torch"].uint16)
    elif format is _FLOAT32:
        taps = taps.float()
    return taps.numpy() if taps.is_cpu and not taps.requires_grad else taps.numpy(force=True)
