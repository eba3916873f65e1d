from typing import TypeAlias

_Where: TypeAlias = tuple[int, int, int]  # tier index, threads, address of GOMP_parallel or 0
_Activations: TypeAlias = tuple[int, int, int, int]  # address, kind, rows, row stride
_Routing: TypeAlias = tuple[int, int, int]  # address of ids, address of weights, top_k

def tiers() -> list[tuple[str, int]]: ...
def linear(where: _Where, matrices: int, count: int, grouped: bool, x: _Activations, out: int, /) -> None: ...
def expert_bank(
    where: _Where, experts: int, routed: int, limit: float, x: _Activations, routing: _Routing, out: int, /
) -> None: ...
def viterbi(
    where: _Where, codebook: int, half_bits: int, targets: int, tiles: int, states: int, /
) -> None: ...
