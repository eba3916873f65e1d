"""The training corpus: a folder of shards, each holding the target's answers and hidden states."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ...drafter.checkpoint.tensor_files import refuse_stand_in
from .openings import draw_opening
from .writer import Writer, Written

_FORMAT_VERSION = "1"
_BATCH = 192
_BATCHES_PER_SHARD = 3  # prompts are sorted by length across these, which saves padding
_WRITTEN_PROMPT_TOKENS = 56
PROMPTS_PER_SHARD = _BATCH * _BATCHES_PER_SHARD


@dataclass(frozen=True)
class CorpusSettings:
    """What a shard's contents depend on. A shard made under other settings is refused."""

    target: str
    tap_layers: tuple[int, ...]
    new_tokens: int
    seed: int

    def metadata(self) -> dict[str, str]:
        return {"format_version": _FORMAT_VERSION, "settings": json.dumps(asdict(self))}


def _batches_by_length(rows: Sequence[list[int]]) -> Iterator[list[int]]:
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    return (order[start : start + _BATCH] for start in range(0, len(order), _BATCH))


def invent_prompts(writer: Writer, count: int, seed: str) -> list[str]:
    """Has the target finish our openings, by sampling inside the user's turn."""
    rng = random.Random(seed)
    sampler = torch.Generator().manual_seed(rng.getrandbits(63))
    openings = [draw_opening(rng) for _ in range(count)]
    user_turn = writer.chat_text("\0").partition("\0")[0]
    encoded = [writer.encode(user_turn + opening.text or "\n") for opening in openings]
    prompts = []
    for batch in _batches_by_length(encoded):
        results = writer.write([encoded[i] for i in batch], _WRITTEN_PROMPT_TOKENS, sampler=sampler)
        for index, result in zip(batch, results, strict=True):
            middle = writer.tokenizer.decode(result.tokens[result.prompt_length :], skip_special_tokens=True)
            prompts.append(openings[index].complete(middle, finished=result.tokens[-1] in writer.stop_ids))
    return prompts


def write_shard(path: Path, writer: Writer, encoded: Sequence[list[int]], settings: CorpusSettings) -> None:
    texts: list[Written] = []
    for batch in _batches_by_length(encoded):
        texts += writer.write([encoded[i] for i in batch], settings.new_tokens, settings.tap_layers)
    tensors = {
        "tokens": torch.cat([text.tokens for text in texts]),
        "states": torch.cat([text.states for text in texts]),
        "lengths": torch.tensor([len(text.tokens) for text in texts]),
        "prompt_lengths": torch.tensor([text.prompt_length for text in texts]),
    }
    unfinished = path.with_suffix(".part")
    save_file(tensors, unfinished, settings.metadata())
    unfinished.replace(path)


def read_shard(path: Path, settings: CorpusSettings) -> list[Written]:
    made_with, texts = _read(path)
    if made_with != settings:
        raise ValueError(f"{path} was made with other settings ({made_with}); use another corpus folder")
    return texts


def read_corpus(folder: Path) -> tuple[CorpusSettings, list[Written]]:
    """Every text of a corpus, whatever its settings."""
    paths = sorted(folder.glob("shard-*.safetensors"))
    if not paths:
        raise ValueError(f"{folder} is not a corpus of `dspark distill`: it has no shard-*.safetensors")
    settings, texts = _read(paths[0])
    return settings, texts + [text for path in paths[1:] for text in read_shard(path, settings)]


def _read(path: Path) -> tuple[CorpusSettings, list[Written]]:
    """The states are mapped from the file, so a corpus may be larger than memory."""
    refuse_stand_in(path)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if (version := metadata["format_version"]) != _FORMAT_VERSION:
                raise ValueError(f"{path} has format version {version}; this release reads {_FORMAT_VERSION}")
            fields = json.loads(metadata["settings"])
            settings = CorpusSettings(**fields | {"tap_layers": tuple(fields["tap_layers"])})
            tokens, states, lengths, prompt_lengths = map(
                file.get_tensor, ("tokens", "states", "lengths", "prompt_lengths")
            )
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error}); delete it to have it written again") from None
    ends = list(accumulate(lengths.tolist()))
    return settings, [
        Written(tokens[start:end], int(prompt_lengths[index]), states[start - index : end - index - 1])
        for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
    ]
