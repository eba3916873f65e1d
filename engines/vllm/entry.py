"""What every vLLM process runs, whether or not it uses a sidecar. So it imports nothing else of ours."""

import logging
import os
import re
from typing import Any

_METHOD = "dspark_sidecar"
_RELEASE = (0, 35)
_OVERRIDE = "DSPARK_ALLOW_UNTESTED_VLLM"


def register() -> None:
    """Adds the speculative method `dspark_sidecar` to vLLM. It never raises."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method(_METHOD, f"{__name__}.SidecarConfig")
    except Exception as error:  # a plugin's exception would stop a vLLM that never asked for it
        logging.getLogger("dspark.engines").warning("%s (%s)", _unsupported(), error)


def __getattr__(name: str) -> Any:
    """vLLM looks the class up once the method is selected, so only then can its version be a fault."""
    if name != "SidecarConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    release = tuple(map(int, re.findall(r"\d+", _version())[:2]))
    if release != _RELEASE and os.environ.get(_OVERRIDE) != "1":
        raise ValueError(f"{_unsupported()}. Set {_OVERRIDE}=1 to try it anyway")
    try:
        from .config import SidecarConfig
    except ImportError as error:
        raise ValueError(f"{_unsupported()} ({error})") from error
    globals()[name] = SidecarConfig
    return SidecarConfig


def _version() -> str:
    try:
        from vllm import __version__
    except ImportError:
        return "unknown"
    return __version__


def _unsupported() -> str:
    needed = ".".join(map(str, _RELEASE))
    return f"the speculative method {_METHOD} needs vLLM {needed}, and this vLLM's version is {_version()}"
