"""A synthetic drafter's decode rounds: graph replay against the same step run eagerly."""

from collections.abc import Iterator

import torch

from .._graph_timing import Bench
from .drafters import captured_drafter, use_device
from .plan import Form, Row


def rounds(device_name: str, form: Form, name: str) -> Iterator[Row]:
    device = use_device(device_name)
    drafter = captured_drafter(name, device, form.batch_sizes, form)
    shared = {
        "weights": form.drafters[name],
        "backend": drafter.info.backend,
        "context_rows": drafter.info.window,
        "resident_bytes": sum(drafter.memory_table().values()),
    }
    with torch.inference_mode():
        bench = Bench(drafter, form.seconds, drafter.info.window)
        keys = [key for key in drafter._runner.keys if key.batch and key.insert_rows]
        for key in keys:
            if not key.sampled or key.batch in form.few_batch_sizes:
                yield shared | bench.time_step(key)
        for key in keys:
            if not key.sampled and key.batch in form.few_batch_sizes:
                yield {"batch": key.batch} | bench.break_down(key)
