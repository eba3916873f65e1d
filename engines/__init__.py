"""The target's side of a round: the connection, shadow mode, the log, traces and verify length.

Each engine is a subpackage. Names load on first use, because every vLLM process imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .connection import Connection
    from .costs import CostTable
    from .fit import TargetShape
    from .log.file import AcceptanceLog
    from .lookup import Lookup
    from .policies import FixedLength, Scheduler, Threshold, VerifyPolicy
    from .shadow.scoring import Shadow
    from .trace.writer import Trace

__all__ = ["AcceptanceLog", "Connection", "CostTable", "Lookup", "Shadow", "TargetShape"]
__all__ += ["FixedLength", "Scheduler", "Threshold", "Trace", "VerifyPolicy"]
_HOMES = {"AcceptanceLog": "log.file", "CostTable": "costs", "Shadow": "shadow.scoring"}
_HOMES |= {"Connection": "connection", "Lookup": "lookup", "TargetShape": "fit", "Trace": "trace.writer"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'policies')}"), name)
