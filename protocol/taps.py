"""The formats of tap frames."""

import numpy as np


class TapFormat:
    """A float format of tap frames, seen as integers so that bfloat16 needs no library."""

    def __init__(self, name: str, itemsize: int, infinity: int) -> None:
        self.name = name
        self.itemsize = itemsize
        self.bits = np.dtype(f"<u{itemsize}")
        self._signed = np.dtype(f"<i{itemsize}")
        self._infinity = infinity
        self._negative_infinity = infinity | 1 << (8 * itemsize - 1)

    def all_finite(self, bits: np.ndarray) -> bool:
        """Two maxima and no temporary: signed order finds +inf and +NaN, unsigned order their negatives."""
        if not bits.size:
            return True
        # argmax, because max sets up a ufunc, which takes longer than the scan.
        signed = bits.view(self._signed)
        return (
            bits.item(bits.argmax()) < self._negative_infinity
            and signed.item(signed.argmax()) < self._infinity
        )


TAP_FORMATS = {
    "bfloat16": TapFormat("bfloat16", 2, 0x7F80),
    "float16": TapFormat("float16", 2, 0x7C00),
    "float32": TapFormat("float32", 4, 0x7F800000),
}
