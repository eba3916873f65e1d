"""Finds a model's files, in a local folder or on the Hugging Face hub."""

import logging
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

from ...protocol.hub_ids import HUB_ID_FORM, HubId, commit_of, parse_hub_id
from ...protocol.reading import MIB, failure, read_json
from ..errors import CheckpointError
from .tensor_files import GGUF_ADVICE, Shard, StoredTensor, list_tensors, open_shard, refuse_stand_in

log = logging.getLogger("dspark.drafter")

BUNDLED = Path(__file__).parents[1] / "bundled"
_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_MOST_JSON_BYTES, _MOST_INDEX_BYTES = 64 * MIB, 256 * MIB


class ModelFolder:
    """A folder, a hub id or "demo". Hub files are downloaded one by one, when they are asked for.

    The first of them settles the commit, so that a branch that moves meanwhile can't mix two models.

    With `headers_only`, weights are never downloaded, and so their tensors can't be read.
    """

    def __init__(self, location: str | Path, *, headers_only: bool = False) -> None:
        self.name, self._headers_only = str(location), headers_only
        self._unreachable: CheckpointError | None = None
        path = BUNDLED if location == "demo" else Path(os.path.expanduser(location))
        self.local = path if path.is_dir() else None
        if self.local is None and path.exists():
            if path.is_file():
                refuse_stand_in(path)
            raise CheckpointError(f"{location} is a file; give the folder that holds {_CONFIG}")
        hub_id = None if isinstance(location, Path) else parse_hub_id(location)
        if self.local is None and hub_id is None:
            raise CheckpointError(f"{location} is neither a folder nor a hub id such as {HUB_ID_FORM}")
        self._hub_id = hub_id or HubId("", "", None)
        self.commit: str | None = None

    @property
    def location(self) -> str:
        """A name for it that works from any working directory."""
        return str(self.local.resolve()) if self.local else self.name

    def named_inside(self, location: str) -> Self:
        """A model that this one's config names. A relative path starts from this folder, if it can."""
        nearby = self.local and self.local / location
        return type(self)(nearby if nearby and nearby.is_dir() else location, headers_only=self._headers_only)

    def find(self, file_name: str) -> Path | None:
        if self.local:
            path = self.local / file_name
            return path if path.exists() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            cached = hf_hub_download(*self._address(file_name), revision=self._revision)
        except LocalEntryNotFoundError as error:
            # Offline, an optional file may be taken as absent. For a needed one, this is the real cause.
            self._unreachable = self._hub_failure(file_name, error)
            return None
        except EntryNotFoundError:
            return None
        except Exception as error:  # the hub's HTTP client, and so its errors, vary between releases
            raise self._hub_failure(file_name, error) from None
        if self.commit is None and (commit := commit_of(cached)):
            self.commit = commit
            log.info("%s is commit %s", self.name, commit)
        return Path(cached)

    def read_json(self, file_name: str) -> Any:
        """None if there is no such file."""
        if (path := self.find(file_name)) is None:
            return None
        refuse_stand_in(path)
        try:
            return read_json(path, _MOST_INDEX_BYTES if file_name == _INDEX else _MOST_JSON_BYTES)
        except ValueError as error:
            raise CheckpointError(str(failure(f"read {path}", error))) from None

    def read_config(self) -> Any:
        if (document := self.read_json(_CONFIG)) is None:
            raise self._lacks(f"has no {_CONFIG}")
        return document

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
        """Reads headers only. With an index, no shard without a wanted tensor is fetched or opened."""
        if (shard_of := self._weight_map) is None:
            return list_tensors(self._unindexed_shards, wanted)
        examples = {shard: tensor for tensor, shard in shard_of.items() if wanted(tensor)}
        for shard, tensor in examples.items():
            path = PurePosixPath(shard.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts:
                raise CheckpointError(f"{_INDEX} puts {tensor} in {shard}, outside the checkpoint's folder")
        return list_tensors((self._indexed_shard(*example) for example in sorted(examples.items())), wanted)

    @property
    def is_indexed(self) -> bool:
        return self._weight_map is not None

    def tensor_names(self) -> list[str]:
        if self._weight_map is not None:
            return list(self._weight_map)
        return [name for shard in self._unindexed_shards for name in shard.entries]

    @property
    def _revision(self) -> str | None:
        return self.commit or self._hub_id.revision

    def _address(self, file_name: str) -> tuple[str, str]:
        """The repository, and the file's path in it."""
        return self._hub_id.repository, str(PurePosixPath(self._hub_id.subfolder, file_name))

    @cached_property
    def _weight_map(self) -> dict[str, str] | None:
        if (index := self.read_json(_INDEX)) is None:
            return None
        shard_of = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(shard_of, dict) or not all(isinstance(name, str) for name in shard_of.values()):
            raise CheckpointError(f"{_INDEX} in {self.name} has no weight_map from tensors to files")
        return shard_of

    def _indexed_shard(self, shard: str, tensor: str) -> Shard:
        if opened := self._shard(shard):
            return opened
        raise self._unreachable or CheckpointError(f"{shard} is missing from {self.name}; it holds {tensor}")

    @cached_property
    def _unindexed_shards(self) -> list[Shard]:
        if opened := self._shard(_SINGLE):
            return [opened]
        if self.local and (shards := sorted(self.local.glob("[!.]*.safetensors"))):
            return [open_shard(shard) for shard in shards]
        raise self._lacks(f"has neither {_SINGLE} nor {_INDEX}")

    def _shard(self, file_name: str) -> Shard | None:
        if self._headers_only and not self.local:
            return self._remote_shard(file_name)
        path = self.find(file_name)
        return open_shard(path) if path else None

    def _remote_shard(self, file_name: str) -> Shard | None:
        from huggingface_hub import parse_safetensors_file_metadata, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError

        address = self._address(file_name)
        if isinstance(cached := try_to_load_from_cache(*address, revision=self._revision), str):
            return open_shard(Path(cached))
        try:
            tensors = parse_safetensors_file_metadata(*address, revision=self._revision).tensors
        except EntryNotFoundError:
            return None
        except Exception as error:
            raise self._hub_failure(file_name, error) from None
        return Shard(Path(self.name, file_name), {name: (t.dtype, t.shape) for name, t in tensors.items()})

    def _lacks(self, problem: str) -> CheckpointError:
        """Says what the folder holds in place of a missing file, where that explains it."""
        if self._unreachable:
            return self._unreachable
        suffixes = {path.suffix.lower() for path in self.local.iterdir()} if self.local else set()
        if ".gguf" in suffixes or (not self.local and "gguf" in self.name.lower()):
            problem += f": it holds {GGUF_ADVICE}"
        elif suffixes & {".bin", ".pt", ".pth"} and ".safetensors" not in suffixes:
            problem += ": its weights are pickled, and pickles are never loaded; convert them to safetensors"
        elif self.local and (snapshots := sorted(self.local.glob(f"snapshots/*/{_CONFIG}"))):
            problem += f": it is an entry of the hub's cache; give {snapshots[-1].parent}"
        return CheckpointError(f"{self.name} {problem}")

    def _hub_failure(self, file_name: str, error: Exception) -> CheckpointError:
        reason = " ".join(str(error).split())
        return CheckpointError(f"{self.name} is not a folder, and the hub gave no {file_name}: {reason}")
