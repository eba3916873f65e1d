"""A stand-in for CUDA graph capture that needs no GPU.

It runs a step once, keeps its tensor ops and kernel launches, and repeats them on the same tensors
without the step's Python. What would break a real graph breaks here too: a host read raises, and a
frozen Python value or a rebound buffer gives wrong results.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...exl3.launch import Launch, intercept_launches

_HOST_READS = frozenset(
    ("item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero", "_local_scalar_dense", "__array__")
)
_HOST_WRITES = frozenset(("tensor", "as_tensor", "from_numpy", "lift_fresh", "lift_fresh_copy"))
_ALLOCATIONS = frozenset(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"))


class NotCapturableError(RuntimeError):
    """The step did something that a CUDA graph can't repeat."""


@dataclass(slots=True)
class TorchOp:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Any]

    def run(self) -> None:
        fresh_results = tree_leaves(self.function(*self.args, **self.kwargs))
        for recorded, fresh in zip(self.results, fresh_results, strict=True):
            if isinstance(recorded, Tensor) and fresh is not recorded:
                recorded.copy_(fresh)


@dataclass
class Recording:
    """Calling it replays the step. Views and allocations do no work, so they are not among `work`."""

    work: list[TorchOp | Launch] = field(default_factory=list)
    _launching: bool = False

    @torch.inference_mode()
    def __call__(self) -> None:
        for item in self.work:
            item.run()

    @property
    def launches(self) -> list[Launch]:
        return [item for item in self.work if isinstance(item, Launch)]


def record(step: Callable[[], None], *, run_launches: bool = True) -> Recording:
    """Without `run_launches`, kernels are only listed, which lets a step run on meta tensors."""
    recording = Recording()

    def on_launch(launch: Launch) -> None:
        recording.work.append(launch)
        recording._launching = True  # a kernel may read its own arguments, as the interpreter does
        try:
            if run_launches:
                launch.run()
        finally:
            recording._launching = False

    with intercept_launches(on_launch), _HostAccessGuard(recording), _OpRecorder(recording):
        step()
    return recording


def _refuse_host_access(name: str) -> None:
    if name in _HOST_READS:
        raise NotCapturableError(f"the step reads a tensor on the host, with {name}")
    if name in _HOST_WRITES:
        raise NotCapturableError(f"the step makes a tensor from host data, with {name}")


class _HostAccessGuard(TorchFunctionMode):
    """Catches the host accesses that never reach the dispatcher, such as `tolist`."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._recording._launching:
            _refuse_host_access(getattr(func, "__name__", ""))
        return func(*args, **kwargs or {})


class _OpRecorder(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._recording._launching:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        _refuse_host_access(name)
        if name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1]):
            raise NotCapturableError("the step indexes by a mask, so a shape depends on data")
        with self:  # inference mode hands us composite ops whole, and they may hide a host read
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if torch.Tag.dynamic_output_shape in func.tags and name != "index":
            raise NotCapturableError(f"the shape of {name} depends on data")
        result = func(*args, **kwargs)
        results = tree_leaves(result)
        sources = _storages(tree_leaves((args, kwargs)))
        computes = func._schema.is_mutable or not _storages(results) <= sources
        if computes and name not in _ALLOCATIONS:
            self._recording.work.append(TorchOp(name, func, args, kwargs, results))
        return result


def _storages(values: list[Any]) -> set[int]:
    return {value.untyped_storage()._cdata for value in values if isinstance(value, Tensor)}
