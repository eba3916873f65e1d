"""Distillation from start to finish: corpus, labels, training, checkpoint."""

import hashlib
import json
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ...drafter.arguments import activation_dtype, usable_device, whole_numbers
from ...drafter.checkpoint.borrowing import Lender
from ...drafter.checkpoint.folders import ModelFolder
from ...drafter.checkpoint.saving import require_vacant, save_checkpoint
from ...drafter.families.recognition import config_document, layout_of
from ...engines.prompt import Prompt
from ...engines.transformers.text import encode_prompts
from ..progress import progress_bar
from .corpus import PROMPTS_PER_SHARD, CorpusSettings, invent_prompts, read_shard, write_shard
from .examples import make_example, tokens_by_frequency
from .recipe import default_tap_layers, new_student, small_config
from .training import accepted_per_anchor, train
from .writer import Writer, Written

_DEFAULT_COUNT = 8 * PROMPTS_PER_SHARD
_HELD_OUT_EVERY = 50


@dataclass(frozen=True)
class Plan:
    family: str
    target: str
    prompts: list[Prompt] | None  # None has the target write them
    count: int | None
    new_tokens: int
    steps: int
    tap_layers: tuple[int, ...] | None
    corpus: Path
    device: str
    dtype: str
    compiled: bool
    seed: int


def distil(plan: Plan, dest: Path) -> dict[str, Any]:
    require_vacant(dest)
    if plan.corpus.resolve().is_relative_to(dest.resolve()):
        raise ValueError(f"the corpus folder {plan.corpus} must lie outside {dest}")
    device = usable_device(plan.device)
    # The checkpoint names its target, so a folder's path must work from anywhere.
    target = str(Path(plan.target).resolve()) if Path(plan.target).is_dir() else plan.target
    writer = Writer(target, str(device), activation_dtype(plan.dtype, device))
    layers = writer.model.config.num_hidden_layers
    taps = tuple(whole_numbers("--tap-layers", plan.tap_layers or default_tap_layers(layers), 0, layers - 1))
    config = small_config(plan.family, target, writer.model, taps)
    # The drafter will need it: fail now, not after hours.
    Lender(ModelFolder(target), config.vocab_size).embedding(layout_of(config).target_embedding)

    texts = _gather_texts(plan, writer, CorpusSettings(target, taps, plan.new_tokens, plan.seed))
    frequent = tokens_by_frequency(texts, config.vocab_size)[: config.draft_vocab_size]
    target_ids = frequent.sort().values
    head = writer.model.get_output_embeddings().weight.detach()[target_ids]
    examples = []
    with progress_bar("Labelling", len(texts)) as advance:
        for text in texts:
            if example := make_example(text, head, config.window):
                examples.append(example)
            advance(1)
    if not examples:
        raise ValueError("the target stopped at once on every prompt, so there is nothing to train on")
    held_out = examples[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]
    del examples[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY]

    student = new_student(config, writer.model, target_ids, examples, plan.seed)
    recent: deque[float] = deque(maxlen=50)
    with progress_bar("Training", plan.steps) as advance:
        for accepted in train(student, examples, plan.steps, plan.seed, plan.compiled):
            recent.append(accepted)
            advance(1, f"({fmean(recent):.2f} accepted per anchor)")
    files = {"config.json": config_document(config), "markov_top_tokens.json": frequent.tolist()}
    save_checkpoint(dest, student.export(), files)
    return {
        "texts": len(examples),
        "answer_tokens": sum(len(example.label_ids) for example in examples),
        "steps": plan.steps,
        "training_accepted": fmean(recent),
        "held_out_accepted": accepted_per_anchor(student, held_out) if held_out else None,
    }


def _gather_texts(plan: Plan, writer: Writer, settings: CorpusSettings) -> list[Written]:
    """Writes the shards that the corpus folder lacks. A shard's name says which prompts it answers."""
    given = plan.prompts and plan.prompts[: plan.count]
    total = len(given) if given else plan.count or _DEFAULT_COUNT
    encoded = encode_prompts(writer.tokenizer, given or (), writer.model.config.vocab_size)  # fail early
    plan.corpus.mkdir(parents=True, exist_ok=True)
    texts: list[Written] = []
    with progress_bar("Generating", total) as advance:
        for index, start in enumerate(range(0, total, PROMPTS_PER_SHARD)):
            count = min(PROMPTS_PER_SHARD, total - start)
            prompts = given and [each.content() for each in given[start : start + count]]
            label = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16] if prompts else count
            path = plan.corpus / f"shard-{index:05}-{label}.safetensors"
            if not path.exists():
                invented = () if given else invent_prompts(writer, count, f"{plan.seed}/{index}")
                rows = encoded[start : start + count] or [
                    writer.encode(writer.chat_text(p)) for p in invented
                ]
                write_shard(path, writer, rows, settings)
            texts += read_shard(path, settings)
            advance(count)
    return texts
