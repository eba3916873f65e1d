"""The two files of results. They are meant to be posted, so they name no host, user or folder."""

import getpass
import json
import re
import socket
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ....protocol.writing import Output
from .page import MARK, render_page

KIND, FORMAT_VERSION = "dspark bench card", 1
_NAME = f"from `{KIND}`"
_RESULTS = Output(_NAME, lambda data: data.startswith(_as_json({"kind": KIND})[:-3].encode()))
_PAGE = Output(_NAME, lambda data: data.startswith(MARK.encode()))
_FREE_TEXT = ("error", "log", "detail")  # the keys whose values may quote anything
_FOLDERS = re.compile(r"(?<![\w.])(?:/[^/\s'\"]+)+/")


def choose_path(given: Path | None) -> Path:
    """Without one, the first free name here. A given one may hold earlier results, and nothing else."""
    if given is None:
        names = (Path(f"dspark-card{f'-{number}' * (number > 1)}.json") for number in count(1))
        return next(path for path in names if not path.exists() and not page_path(path).exists())
    if given.suffix != ".json":
        raise ValueError(f"--output must end in .json, not {given.name!r}")
    if not given.parent.is_dir():
        raise ValueError(f"--output: there is no folder {given.parent}")
    _RESULTS.check(given)
    _PAGE.check(page_path(given))
    return given


def page_path(path: Path) -> Path:
    return path.with_suffix(".md")


def save(results: dict[str, Any], path: Path) -> None:
    """Each file is replaced whole, so that it is readable whenever the run ends."""
    _RESULTS.write(path, _as_json(results))
    _PAGE.write(page_path(path), render_page(results))


def anonymised(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: anonymised(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [anonymised(each, key) for each in value]
    if not (isinstance(value, str) and key in _FREE_TEXT):
        return value
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name and no home
        names[getpass.getuser()] = "<user>"
        if (home := Path.home()).name:
            value = value.replace(str(home), "/home/")
    value = _FOLDERS.sub("", value.replace("//", "/"))
    for name in filter(None, names):
        value = re.sub(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", names[name], value, flags=re.I)
    return value


def _as_json(results: dict[str, Any]) -> str:
    return json.dumps(results, indent=1) + "\n"
