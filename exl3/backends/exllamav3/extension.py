"""Finds exllamav3's compiled extension. Importing the package itself may start a very long build."""

import logging
import os
import sys
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

import torch

log = logging.getLogger("dspark.exl3")

_NAME = "exllamav3_ext"
_SERIES = ("1.6.", "1.7.")  # its functions take their arguments by position, and change between series


def extension_is_built() -> bool:
    """Whether a usable build exists. It never starts one."""
    try:
        sources = extension_sources()
        return _load_built(sources) is not None
    except PackageNotFoundError:
        return False
    except (ImportError, ValueError) as error:
        log.warning("exllamav3 is installed, but can't be used: %s", error)
        return False


def load_extension() -> ModuleType:
    """Builds it if need be."""
    # Otherwise products of one or two rows round their inputs to int8. It reads this at its first call.
    os.environ["EXL3_INT8_GEMV"] = "0"
    try:
        if (extension := _load_built(extension_sources())) is not None:
            return extension
        log.warning("building exllamav3's extension, which needs the CUDA toolkit and takes a long time")
        return import_module("exllamav3.ext").exllamav3_ext
    except PackageNotFoundError:
        raise ValueError("the exllamav3 back end needs `pip install 'dspark-drafter[exllamav3]'`") from None
    except (ImportError, OSError, RuntimeError) as error:
        raise ValueError(
            f"exllamav3's extension can't be loaded ({error}); use the triton back end"
        ) from error


def installed_version() -> str:
    version = distribution("exllamav3").version
    if not version.startswith(_SERIES):
        raise ValueError(f"exllamav3 1.6 or 1.7 is needed, but {version} is installed")
    return version


def extension_sources() -> Path:
    installed_version()
    return Path(str(distribution("exllamav3").locate_file(f"exllamav3/{_NAME}")))


def _load_built(sources: Path) -> ModuleType | None:
    if _NAME in sys.modules:
        return sys.modules[_NAME]
    spec = find_spec(_NAME)
    if spec is None or not (spec.origin or "").endswith(tuple(EXTENSION_SUFFIXES)):
        spec = _cached_build(sources)
    if spec is None or spec.loader is None:
        return None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return sys.modules.setdefault(_NAME, module)


def _cached_build(sources: Path) -> ModuleSpec | None:
    """What torch's JIT left behind, unless exllamav3 has been installed anew since."""
    folder = os.environ.get("TORCH_EXTENSIONS_DIR")
    if folder is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
        python = f"py{sys.version_info.major}{sys.version_info.minor}{getattr(sys, 'abiflags', '')}"
        folder = str(cache / "torch_extensions" / f"{python}_cu{(torch.version.cuda or '').replace('.', '')}")
    library, bindings = Path(folder, _NAME, f"{_NAME}.so"), sources / "bindings.cpp"
    if library.is_file() and bindings.is_file() and library.stat().st_mtime >= bindings.stat().st_mtime:
        return spec_from_file_location(_NAME, library)
    return None
