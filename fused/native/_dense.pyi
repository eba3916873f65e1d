from typing import TypeAlias

# The addresses of the ring, the key gain and the frequencies; slots, window, KV heads, head size, bf16, eps.
_Ring: TypeAlias = tuple[float, ...]

def store_keys_and_values(ring: _Ring, kv: int, slots: int, positions: int, rows: int, /) -> None: ...
def attend(where: tuple[int, int, int], ring: _Ring, /, *addresses_and_settings: float) -> None: ...
