"""The facts behind `dspark inspect`."""

from collections import Counter, defaultdict
from typing import Any

import torch

from ..drafter.arguments import activation_dtype
from ..drafter.checkpoint.reading import Checkpoint
from ..drafter.loading import default_storage, least_storage, passing_needs, sized_config
from ..exl3.formats import DenseMatrix
from ..protocol.window import PAGE_ROWS


def describe(checkpoint: Checkpoint, slots: int, window: int | None, dtype_name: str) -> dict[str, Any]:
    config, layout = sized_config(checkpoint.config, window, None), checkpoint.layout
    dtype = activation_dtype(dtype_name, torch.device("cuda"))
    storage = default_storage(config, least_storage(config, slots, dtype))
    pages = {"pages": storage.pool.nbytes} if storage.pool.nbytes else {}
    sizes: Counter[str] = Counter()
    formats: dict[str, set[str]] = defaultdict(set)
    for name in (*layout.tensors, *layout.linears):
        is_linear = name in layout.linears
        outline = (
            checkpoint.matrix_outline(name) if is_linear else DenseMatrix(checkpoint.tensor_outline(name))
        )
        sizes[layout.component_of(name)] += outline.nbytes
        formats[layout.component_of(name)].add(outline.label)
    memory = dict(sizes.most_common()) | {"windows": storage.window_bytes} | pages | passing_needs(checkpoint)
    return {
        "family": config.family,
        "commit": checkpoint.folder.commit,
        "target": checkpoint.target,
        "stages": config.stages,
        "hidden_size": config.hidden_size,
        "tap_layers": list(config.tap_layers),
        "target_layers": checkpoint.config.target_layers,
        "block_size": config.block_size,
        "drafts": config.block_size - config.first_draft_row,
        "vocab_size": config.vocab_size,
        "draft_vocab_size": config.draft_vocab_size,
        "markov_head": config.markov_kind,
        "confidence_head": config.confidence_head,
        "selector_top_k": selector.top_k if (selector := getattr(config, "selector", None)) else None,
        "window": config.window,
        "window_is_limit": config.window_is_limit,
        "slots": slots,
        "paged_stages": sum(config.paged_stages),
        "pool_rows": (storage.pool.shape[1] - storage.first_page) * PAGE_ROWS,
        "pool_row_bytes": storage.page_bytes // PAGE_ROWS,
        "dtype": str(dtype).removeprefix("torch."),
        "formats": {component: sorted(names) for component, names in formats.items()},
        "borrowed": sorted(map(layout.component_of, checkpoint.borrowed)),
        "unread_keys": list(config.unread_keys),
        "memory_bytes": memory,
        "total_bytes": sum(memory.values()),
        "card_bytes": sum(memory.values()) - memory["embedding"],
    }
