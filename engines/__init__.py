"""The target's side of a round: the connection, shadow mode, the acceptance log and verify length.

Each engine is a subpackage. Names load on first use, because every vLLM process imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .connection import Connection as Connection
    from .costs import CostTable as CostTable
    from .fit import TargetShape as TargetShape
    from .log.file import AcceptanceLog as AcceptanceLog
    from .policies import FixedLength as FixedLength
    from .policies import Scheduler as Scheduler
    from .policies import Threshold as Threshold
    from .policies import VerifyPolicy as VerifyPolicy
    from .shadow.scoring import Shadow as Shadow

_HOMES = {
    "Connection": "connection",
    "CostTable": "costs",
    "TargetShape": "fit",
    "AcceptanceLog": "log.file",
    **dict.fromkeys(("FixedLength", "Scheduler", "Threshold", "VerifyPolicy"), "policies"),
    "Shadow": "shadow.scoring",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
