"""What the adapter uses of exllamav3, so that any release can be held to it before a job runs."""

import re
from importlib import import_module
from inspect import getsource

_TESTED = "1.4.2 and 1.7.4"
# Most of these are keys and calls inside functions, which only the source shows.
NAMES = {
    "exllamav3.generator.generator": (
        "draft_model draft_cache num_draft_tokens default_draft_size dflash_draft draft_verifier_params "
        "sample_from_state draft_confidence_len update_kv_from_target target_hidden lengths cache_seqlens "
        "active_jobs pending_jobs iterate_gen draft_tokens cancel clear_queue"
    ),
    "exllamav3.generator.job": (
        "update_kv_from_target block_table is_prefill_done is_finished serial_number sequences embeddings "
        "eos_reason max_new_tokens sampler"
    ),
    "exllamav3.generator.pagetable": "sequence_ids block_index_tensor",
    "exllamav3.model.model": "last_kv_module_idx",
    "exllamav3.modules.transformer": "TransformerBlock layer_idx export_state_layers export_states",
}


def check_interface() -> None:
    """Raises ValueError, naming everything that the installed release lacks."""
    missing = []
    for module, names in NAMES.items():
        try:
            words = set(re.findall(r"\w+", getsource(import_module(module))))
        except (ImportError, OSError) as error:
            missing.append(f"{module} ({error})")
            continue
        missing += [f"{name} in {module}" for name in names.split() if name not in words]
    if missing:
        raise ValueError(
            f"the sidecar's adapter is tested with exllamav3 {_TESTED}, "
            f"and the installed one lacks {'; '.join(missing)}"
        )
