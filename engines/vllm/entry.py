"""What every vLLM process runs, whether or not it uses a sidecar. So it imports nothing else of ours."""

import logging
import os
import re
from typing import Any

_METHOD = "dspark_sidecar"
_TESTED = ((0, 35), (0, 36))
_OVERRIDE = "DSPARK_ALLOW_UNTESTED_VLLM"


def register() -> None:
    """Adds the speculative method `dspark_sidecar` to vLLM. It never raises."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method(_METHOD, f"{__name__}.SidecarConfig")
    except Exception as error:  # a plugin's exception would stop a vLLM that never asked for it
        logging.getLogger("dspark.engines").warning("%s. It cannot be registered: %s", _untested(), error)


def __getattr__(name: str) -> Any:
    """vLLM looks the class up once the method is selected, so only then can its version be a fault."""
    if name != "SidecarConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    release = tuple(map(int, re.findall(r"\d+", _version())[:2]))
    if release and release < _TESTED[0] and os.environ.get(_OVERRIDE) != "1":
        raise ValueError(f"{_untested()}. Upgrade vLLM, or set {_OVERRIDE}=1 to try it anyway")
    if release not in _TESTED:
        from .interface import missing_parts

        if missing := missing_parts():
            raise ValueError(f"{_untested()}. That lacks {'; '.join(missing)}")
    try:
        from .config import SidecarConfig, share_log
    except ImportError as error:
        raise ValueError(f"{_untested()} ({error})") from error
    if release not in _TESTED:
        share_log()
        logging.getLogger("dspark.engines").warning("%s. Its interface fits, so it is tried", _untested())
    globals()[name] = SidecarConfig
    return SidecarConfig


def _version() -> str:
    try:
        from vllm import __version__
    except ImportError:
        return "unknown"
    return __version__


def _untested() -> str:
    tested = " and ".join(f"{major}.{minor}" for major, minor in _TESTED)
    return f"the speculative method {_METHOD} is tested with vLLM {tested}, and this is vLLM {_version()}"
