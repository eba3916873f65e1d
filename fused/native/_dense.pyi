from typing import TypeAlias

# The fields of `Ring` in csrc/attention.h, in order.
_Ring: TypeAlias = tuple[float, ...]

def store_keys_and_values(ring: _Ring, /, *addresses_and_rows: float) -> None: ...
def attend(where: tuple[int, int, int], ring: _Ring, /, *addresses_and_settings: float) -> None: ...
