"""Turns a step into something that repeats it: a CUDA graph on a GPU, the step itself elsewhere."""

import gc
import threading
from collections.abc import Callable

import torch

Step = Callable[[], None]
Capturer = Callable[[Step], Step]

_WARM_UP_RUNS = 2
_one_capture_at_a_time = threading.Lock()  # torch allows one per process, and replicas load in parallel


def capturer_for(device: torch.device) -> Capturer:
    return _CudaCapturer(device) if device.type == "cuda" else uncaptured


def uncaptured(step: Step) -> Step:
    return step


def card_memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes, once torch has given back its spare ones. Live graphs keep theirs."""
    with _one_capture_at_a_time:
        torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)


class _CudaCapturer:
    """Its graphs share one memory pool, so they must be replayed one at a time."""

    def __init__(self, device: torch.device) -> None:
        with _one_capture_at_a_time:
            gc.collect()  # a dead graph that is collected in mid-capture would spoil the capture
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        with _one_capture_at_a_time, torch.cuda.device(self._device):
            # Compilation, autotuning and first-use allocation would each break the capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for _ in range(_WARM_UP_RUNS):
                    step()
            self._stream.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        return graph.replay
