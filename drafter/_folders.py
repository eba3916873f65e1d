"""Finds a model's files, in a local folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from ._errors import CheckpointError

BUNDLED = Path(__file__).with_name("bundled")
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelFolder:
    """A folder, a hub id or "demo". Hub files are downloaded one by one, when they are asked for."""

    def __init__(self, location: str | Path) -> None:
        self.name = str(location)
        path = BUNDLED if location == "demo" else Path(location).expanduser()
        self.local = path if path.is_dir() else None
        if self.local is None and path.exists():
            raise CheckpointError(f"{location} is a file; give the folder that holds config.json")
        if self.local is None and (isinstance(location, Path) or not _HUB_ID.fullmatch(location)):
            raise CheckpointError(f"{location} is neither a folder nor a hub id such as owner/name")

    def find(self, file_name: str) -> Path | None:
        if self.local:
            path = self.local / file_name
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, file_name))
        except LocalEntryNotFoundError as error:
            if file_name != "config.json":
                return None  # offline, and the cache holds the model without this file
            failure: Exception = error
        except EntryNotFoundError:
            return None
        except Exception as error:  # the hub's HTTP client, and so its errors, vary between releases
            failure = error
        reason = " ".join(str(failure).split())
        raise CheckpointError(f"{self.name} is not a folder, and the hub gave no {file_name}: {reason}")

    def read_json(self, file_name: str) -> Any:
        """None if there is no such file. Bytes go to the parser, which handles BOMs and UTF-16."""
        path = self.find(file_name)
        try:
            return None if path is None else json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from None

    def shards_holding(self, wanted: Callable[[str], bool]) -> list[Path]:
        """The files with the wanted tensors. With an index, no other shard is fetched or opened."""
        index = self.read_json(_INDEX)
        if index is None:
            return self._unindexed_shards()
        shard_of = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(shard_of, dict) or not all(isinstance(name, str) for name in shard_of.values()):
            raise CheckpointError(f"{_INDEX} in {self.name} has no weight_map from tensors to files")
        examples = {shard: tensor for tensor, shard in shard_of.items() if wanted(tensor)}
        return [self._indexed_shard(shard, tensor) for shard, tensor in sorted(examples.items())]

    def _indexed_shard(self, shard: str, tensor: str) -> Path:
        if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts:
            raise CheckpointError(f"{_INDEX} puts {tensor} in {shard}, outside the checkpoint's folder")
        if path := self.find(shard):
            return path
        raise CheckpointError(f"{shard} is missing from {self.name}; it holds {tensor}")

    def _unindexed_shards(self) -> list[Path]:
        if path := self.find(_SINGLE):
            return [path]
        if self.local and (shards := sorted(self.local.glob("[!.]*.safetensors"))):
            return shards
        raise CheckpointError(f"{self.name} has neither {_SINGLE} nor {_INDEX}")
