"""The one seam for native and Triton launches, so that a recorder or a profiler sees them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Launch:
    """One kernel call. It returns nothing and touches no tensor but those it was given or owns."""

    name: str
    kernel: Any
    grid: tuple[int, ...] | None  # None for a native function, which takes the arguments directly
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> None:
        kernel = self.kernel if self.grid is None else self.kernel[self.grid]
        kernel(*self.args, **self.kwargs)


_handler: ContextVar[Callable[[Launch], None]] = ContextVar("launch_handler", default=Launch.run)


def launch_native(name: str, function: Callable[..., object], *args: Any) -> None:
    """Calls native code. Pass activations and outputs as tensors, not addresses, so they stay alive."""
    _handler.get()(Launch(name, function, None, args, {}))


def launch_triton(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    _handler.get()(Launch(kernel.fn.__name__, kernel, grid, args, kwargs))


@contextmanager
def intercept_launches(handler: Callable[[Launch], None]) -> Iterator[None]:
    """Sends this thread's launches to `handler`, which decides whether to run them."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
