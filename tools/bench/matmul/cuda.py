"""`dspark bench matmul` on CUDA: one matrix at a time, under graph replay."""

from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ....exl3.backends.exllamav3 import extension_is_built
from ....exl3.capture import capturer_for
from ....exl3.formats import Matrix
from ....exl3.selection import select_backend
from ...machine import package_versions
from ..clock import milliseconds
from .common import Call, Contender, Plan, compare, describe, seeded_input, seeded_matrix

_REPLAYS_PER_TURN = 10
_LEGEND = (
    "Times are medians of CUDA events round a graph that runs every copy of the matrix once. Error is "
    "relative to the exact fp32 result. 'vs peer' is against the exllamav3 back end."
)


def measure(plan: Plan, device: torch.device) -> dict[str, Any]:
    notes, choices = [_LEGEND], ["triton"]
    if extension_is_built():
        choices.append("exllamav3")
    else:
        notes.append("The exllamav3 back end was left out: its extension is not installed and built.")
    with torch.cuda.device(device):
        results = [result for bits in plan.rates for result in _cases(plan, bits, choices, device)]
    return {"workload": f"A {plan.hidden}x{plan.inner} matrix", "results": results, "notes": notes}


def _cases(plan: Plan, bits: int, choices: list[str], device: torch.device) -> list[dict[str, Any]]:
    matrix = seeded_matrix(plan.hidden, plan.inner, bits)
    dense = matrix.dequantize()
    contenders = [
        *(_backend(matrix, plan, choice, device) for choice in choices),
        _torch(dense, plan, device),
    ]
    results = []
    for rows in plan.row_counts:
        x = seeded_input(rows, plan.hidden)
        on_device = x.to(device, torch.bfloat16)
        case = []
        for contender in contenders:
            ms, output = _time_replays(contender.bind(on_device), plan.rounds * _REPLAYS_PER_TURN, device)
            case.append(describe(contender, bits, dense.numel(), ms, output, linear(x, dense)))
        compare(case[0], case[1 : len(choices)])
        results += case
    return results


def _time_replays(calls: Sequence[Call], replays: int, device: torch.device) -> tuple[float, Tensor]:
    """Median milliseconds a call, and the last call's replayed output on the CPU."""
    outputs: list[Tensor] = []
    replay = capturer_for(device)(lambda: outputs.append([call() for call in calls][-1]))
    return median(milliseconds(replay, device) for _ in range(replays)) / len(calls), outputs[-1].cpu()


def _backend(matrix: Matrix, plan: Plan, choice: str, device: torch.device) -> Contender:
    backend = select_backend(device, torch.bfloat16, choice)
    products = [backend.linear([matrix]) for _ in plan.copies(matrix.nbytes)]
    version = package_versions()["exllamav3"] if choice == "exllamav3" else None
    return Contender(backend.name, "bfloat16", lambda x: [partial(call, x) for call in products], version)


def _torch(dense: Tensor, plan: Plan, device: torch.device) -> Contender:
    weights = [dense.to(device, torch.bfloat16) for _ in plan.copies(2 * dense.numel())]
    return Contender("torch dense", "bfloat16", lambda x: [partial(linear, x, weight) for weight in weights])
