"""One hash for all that decides a drafter's drafts: its weights, its config's maths and its KV format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from ...fused.types import KvFormat
from .config import Config

# Where things are kept, and what a borrower learns only when its target is opened.
_NOT_MATHS = frozenset({"target", "target_layers", "verifier", "embedding_tensor"})


def fingerprint(identity: str, config: Config, kv_format: KvFormat) -> str:
    """Users store it in calibration files, so it must outlive releases.

    A field at its default is left out, which lets a config gain fields. Renaming one, or changing a default,
    changes the hash; tests/release pins it.
    """
    maths = _described(config)
    if config.window_is_adjustable:  # a setting, which the handshake gives on its own
        maths.pop("window", None)
    return hashlib.sha256(json.dumps([identity, maths, kv_format], sort_keys=True).encode()).hexdigest()


def _described(value: Any) -> Any:
    if is_dataclass(value):
        given = ((each, getattr(value, each.name)) for each in fields(value) if _is_maths(each))
        return {each.name: _described(held) for each, held in given if held != _default(each)}
    if isinstance(value, Mapping):
        return {key: _described(held) for key, held in value.items()}
    if isinstance(value, tuple | list):
        return [_described(held) for held in value]
    return float(value) if type(value) is int else value  # JSON's 10000 and 1e4 are one number


def _is_maths(field: Field[Any]) -> bool:
    """`metadata={"fingerprint": ...}` overrules `compare`: floats that we derive can differ between hosts."""
    return field.metadata.get("fingerprint", field.compare) and field.name not in _NOT_MATHS


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
