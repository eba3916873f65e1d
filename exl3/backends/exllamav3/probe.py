"""Tries, on the user's card, every call that the back end will make into exllamav3."""

import torch

from ...formats.random import random_matrix
from ...interface import Backend, Expert
from ..reference import ReferenceBackend

_WIDTH = 256
_ROWS = (1, 2, 5, 20)  # it has other kernels for each
_LIMIT = 3e-2  # relative error, which allows for its fp16 sums


class WrongResult(RuntimeError):
    pass


def probe(backend: Backend, device: torch.device) -> None:
    """A build for the host's other card imports cleanly, and so does one of another version."""
    generator = torch.Generator().manual_seed(0)
    reference = ReferenceBackend("cpu", torch.float32)

    def expert(bits: int) -> Expert:
        return Expert(
            *(random_matrix("exl3", _WIDTH, _WIDTH, bits=bits, generator=generator) for _ in range(3))
        )

    routed, shared = [expert(2), expert(2)], expert(5)
    calls = {
        "exl3_gemm": (lambda each: each.linear([shared.up]), 1),
        "exl3_moe_coop": (lambda each: each.expert_bank(routed, shared, 10.0), 3),
    }
    inputs = trial_inputs(max(_ROWS), _WIDTH, len(routed))
    for name, (build, count) in calls.items():
        expected = build(reference)(*inputs[:count])
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                product = build(backend)
                for rows in _ROWS:
                    result = product(*(tensor[:rows].to(device) for tensor in inputs[:count]))
                    require_close(result.cpu(), expected[:rows])
        except (RuntimeError, TypeError, AttributeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"exllamav3's {name} doesn't work on {device} ({cause}); "
                "build its extension again with this card visible, or use the triton back end"
            ) from error


def trial_inputs(rows: int, width: int, experts: int) -> tuple[torch.Tensor, ...]:
    """The arguments of a bank, on the CPU. A linear takes the first."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, width, generator=generator).bfloat16()
    chosen = torch.rand(rows, experts, generator=generator).argsort()[:, :3].contiguous()
    return x, chosen, torch.full(chosen.shape, 0.5, dtype=torch.float32)


def require_close(result: torch.Tensor, expected: torch.Tensor) -> None:
    error = float((result - expected).norm() / expected.norm())
    if not error <= _LIMIT:
        raise WrongResult(f"its result for {len(result)} rows is off by {error:.2g}")
