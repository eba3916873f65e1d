"""Where a target's files come from: a folder, or one commit on the hub."""

import logging
import os
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from ...protocol.hub_ids import HubId, commit_of, parse_hub_id
from ...protocol.reading import MIB, failure, read_json, too_large

log = logging.getLogger("dspark.engines.hub")

_LOCATION = "pretrained_model_name_or_path"
_TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json")
_TEXT_FILES = ("*config.json", "*.index.json", "*.jinja", *_TOKENIZER_FILES)
_MOST_TEXT_BYTES = 256 * MIB


def pretrained_source(name: str) -> dict[str, Any]:
    """`from_pretrained`'s arguments for a folder or a hub id, so that every part comes from one commit."""
    if os.path.isdir(name):
        _check_text_files(Path(name))
        return {_LOCATION: name}
    repository, subfolder, revision = parse_hub_id(name) or HubId(name, "", None)
    config_file = cached_file(repository, "config.json", subfolder=subfolder, revision=revision)
    if config_file:
        _check_text_files(Path(config_file).parent)
    if commit := config_file and commit_of(config_file):
        log.info("%s is commit %s", name, commit)
    return {_LOCATION: repository, "subfolder": subfolder, "revision": commit or revision}


def optional_file(source: dict[str, Any], file_name: str) -> Path | None:
    options = dict(source)
    try:
        path = cached_file(options.pop(_LOCATION), file_name, **options)
    except OSError:
        return None
    return Path(path) if path else None


def processors_chat_template(source: dict[str, Any]) -> str | None:
    """Older vision-language folders keep the template here, where the tokenizer doesn't look."""
    if (path := optional_file(source, "chat_template.json")) is None:
        return None
    document = _read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("chat_template"), str):
        raise ValueError(f"{path} holds no chat_template")
    return document["chat_template"]


def _check_text_files(folder: Path) -> None:
    """transformers would read them whole, whatever their size."""
    for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file()):
        if path.name == "config.json":
            _read_json(path)
        elif path.stat().st_size > _MOST_TEXT_BYTES:
            raise failure(f"read {path}", too_large(_MOST_TEXT_BYTES))


def _read_json(path: Path) -> Any:
    try:
        return read_json(path, _MOST_TEXT_BYTES)
    except ValueError as error:
        raise failure(f"read {path}", error) from None
