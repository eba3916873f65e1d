"""A recording of the bundled drafter's target at work, on which that drafter runs with no download."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..drafter import Drafter
from ..runtime.output import DraftOutput, join_outputs

BUNDLED_RECORDING = Path(__file__).parents[1] / "recorded" / "smollm2.safetensors"
NEAR_TIE = 0.25  # logits: two steps of bfloat16 at the size of a best logit, 16 to 32
_FORMAT_VERSION = 1


class Passage(NamedTuple):
    """A prompt and the target's greedy answer. Each token of the answer is an anchor."""

    tokens: Tensor  # int64 [length]
    taps: Tensor  # bf16 [length - 1, tap width]: the last anchor has no taps yet
    prompt_length: int

    @property
    def anchor_positions(self) -> range:
        return range(self.prompt_length, len(self.tokens))

    def accepted(self, position: int, drafts: Sequence[int]) -> int:
        """How many drafts for the anchor at `position` the answer bears out."""
        answer = self.tokens[position + 1 :].tolist()
        matches = [draft == token for draft, token in zip(drafts, answer, strict=False)]
        return [*matches, False].index(False)


@dataclass(frozen=True)
class RealText:
    target: str
    licence: str
    vocab_size: int
    passages: list[Passage]
    embedding_ids: Tensor  # int64 [rows]: the anchors and the noise token
    embedding_rows: Tensor  # [rows, hidden], as the target stores them

    @classmethod
    def read(cls, path: Path = BUNDLED_RECORDING) -> Self:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["dspark_real_text"])
            if (version := header["format_version"]) != _FORMAT_VERSION:
                raise ValueError(f"{path} has format {version}, and this release reads {_FORMAT_VERSION}")
            passages = [
                Passage(file.get_tensor(f"{index}.tokens"), file.get_tensor(f"{index}.taps"), length)
                for index, length in enumerate(header["prompt_lengths"])
            ]
            embedding = file.get_tensor("embedding_ids"), file.get_tensor("embedding_rows")
        return cls(header["target"], header["licence"], header["vocab_size"], passages, *embedding)

    def write(self, path: Path) -> None:
        tensors = {"embedding_ids": self.embedding_ids, "embedding_rows": self.embedding_rows}
        for index, passage in enumerate(self.passages):
            tensors |= {f"{index}.tokens": passage.tokens, f"{index}.taps": passage.taps}
        header = {
            "format_version": _FORMAT_VERSION,
            "target": self.target,
            "licence": self.licence,
            "vocab_size": self.vocab_size,
            "prompt_lengths": [passage.prompt_length for passage in self.passages],
        }
        save_file(tensors, path, {"dspark_real_text": json.dumps(header)})

    @contextmanager
    def stand_in_target(self) -> Iterator[Path]:
        """A folder to give as the drafter's `target`. Its embedding is zero outside the recorded rows."""
        embedding = self.embedding_rows.new_zeros(self.vocab_size, self.embedding_rows.shape[1])
        embedding[self.embedding_ids] = self.embedding_rows
        with tempfile.TemporaryDirectory(prefix="dspark-") as folder:
            save_file({"model.embed_tokens.weight": embedding}, Path(folder, "model.safetensors"))
            yield Path(folder)


def draft_passage(drafter: Drafter, passage: Passage, positions: Sequence[int]) -> DraftOutput:
    """Drafts in slot 0 for the anchors at these rising positions, as decode rounds would. One row each."""
    drafter.reset_slots([0])
    outputs, held = [], 0
    for position in positions:
        out = drafter.step(
            [0],
            [int(passage.tokens[position])],
            [position - 1],
            tap_slots=[0] * (position - held),
            tap_positions=range(held, position),
            taps=passage.taps[held:position],
        )
        outputs.append(out.cpu())
        held = position
    return join_outputs(outputs)


@dataclass(frozen=True)
class Agreement:
    """A round's drafts are compared up to the first that differs, since the later ones follow from it."""

    rounds: int
    compared: int  # drafts
    near_ties: int  # rounds that part where the expected draft led by no more than `NEAR_TIE`
    disagreements: int  # rounds that part anywhere else
    largest_margin_error: float  # among equal drafts

    @property
    def passed(self) -> bool:
        """A margin is a difference of two logits, so it may move twice as far as one. NaN fails."""
        return not self.disagreements and self.largest_margin_error <= 2 * NEAR_TIE


def compare_drafts(found: DraftOutput, expected: DraftOutput) -> Agreement:
    differs = found.ids != expected.ids
    equal = differs.cumsum(1) == 0
    parting = differs & (differs.cumsum(1) == 1)
    near_ties = int((expected.margins[parting] <= NEAR_TIE).sum())
    return Agreement(
        rounds=len(differs),
        compared=int((equal | parting).sum()),
        near_ties=near_ties,
        disagreements=int(parting.sum()) - near_ties,
        largest_margin_error=float((found.margins - expected.margins).where(equal, 0).abs().max()),
    )
