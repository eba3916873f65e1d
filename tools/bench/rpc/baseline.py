"""Another checkout's client or server, so that two versions can be timed in one run."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from .... import drafter

_PACKAGE = "dspark_baseline"


def import_baseline(folder: Path, name: str) -> ModuleType:
    """It gets this checkout's drafter package, since its own would need its C++ built."""
    if not (folder / name / "__init__.py").is_file():
        raise ValueError(f"--baseline must be a checkout of this project, and {folder} has no {name}/ in it")
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    package.__path__ = [str(folder)]
    sys.modules[f"{_PACKAGE}.drafter"] = drafter
    return import_module(f"{_PACKAGE}.{name}")
