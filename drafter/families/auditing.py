"""Obey or refuse: what becomes of the keys that a family doesn't compute."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from ..errors import CheckpointError
from .key_table import INERT, READ, Key
from .keys import Keys, Settings

_OWN_SECTIONS = ("rope_parameters", "rope_scaling")  # and all that have one of these prefixes
_OWN_PREFIXES = ("dspark_", "dflash_", "markov_")


def refuse(needs: Iterable[str]) -> None:
    """Names every cause at once, so that nobody mends one only to meet the next."""
    if causes := "; ".join(needs):
        raise CheckpointError(f"config.json asks for maths that this release doesn't compute: {causes}")


def needs(keys: Settings, rows: Mapping[str, Key]) -> Iterator[str]:
    for name, key in rows.items():
        if name in keys and keys.find(name) not in key.neutral:
            yield need(keys, name, key.meaning)


def need(keys: Settings, name: str, meaning: str) -> str:
    return f"{meaning} ({keys.path_of(name)} is {keys.find(name)!r})" if name in keys else meaning


def refuse_skipped_maths(document: Keys, keys: Settings) -> None:
    """Call it after parsing."""
    unread = set(document.unread())
    refuse(needs(keys, {name: key for name, key in READ.items() if unread & {*keys.paths_of(name)}}))


def refuse_unknown_keys(document: Keys, vouched: Collection[str]) -> None:
    """Only the drafter's own: dozens of others are inherited from its target."""
    unknown = []
    for path in document.unread():
        *sections, name = path.split(".")
        is_own = any(part in _OWN_SECTIONS for part in sections) or any(
            part.startswith(_OWN_PREFIXES) for part in (*sections, name)
        )
        if is_own and name not in INERT and name not in vouched and path not in vouched:
            unknown.append(path)
    if unknown:
        raise CheckpointError(
            f"config.json has drafter settings that this release doesn't know, and that may change the "
            f"maths. If you know that they don't, pass --ignore-keys {','.join(unknown)}"
        )
