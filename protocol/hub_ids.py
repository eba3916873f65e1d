"""How a model on the Hugging Face hub is named: in options, in configs and in the handshake's `target`."""

import re
from pathlib import Path
from typing import NamedTuple

_PART = r"\w[\w.+-]*"
_HUB_ID = re.compile(rf"({_PART}/{_PART})((?:/{_PART})*)(?:@({_PART}(?:/{_PART})*))?")
_SNAPSHOT = re.compile(r".*/snapshots/([0-9a-f]{40})/")
HUB_ID_FORM = "owner/name[/subfolder][@revision]"


class HubId(NamedTuple):
    repository: str
    subfolder: str  # empty for the root
    revision: str | None  # a branch, a tag or a commit


def parse_hub_id(text: str) -> HubId | None:
    found = _HUB_ID.fullmatch(text)
    return HubId(found[1], found[2][1:], found[3]) if found else None


def commit_of(cached_file: str) -> str | None:
    """The commit that the hub's cache filed it under. Asking the hub instead would fail offline."""
    found = _SNAPSHOT.match(Path(cached_file).as_posix())
    return found[1] if found else None
