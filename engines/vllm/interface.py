"""What the plugin uses of vLLM, so that an untested release can be held to it before anything loads."""

from collections.abc import Iterator
from inspect import signature
from pkgutil import resolve_name
from typing import Any

_WORKER = "vllm.v1.worker.gpu"
_SPECULATOR = f"{_WORKER}.spec_decode.speculator:BaseSpeculator"
MEMBERS = {
    f"{_WORKER}.spec_decode.speculator_config:SpeculatorConfig": (
        "configure speculator_class supported_options uses_aux_hidden_states "
        "adaptive_verification_uses_draft_logits"
    ),
    _SPECULATOR: "propose add_request on_requests_finished shutdown draft_logits",
    f"{_WORKER}.input_batch:InputBatch": (
        "req_ids num_reqs idx_mapping seq_lens query_start_loc query_start_loc_np num_scheduled_tokens "
        "num_draft_tokens_per_req prefill_len_np num_computed_prefill_tokens_np"
    ),
    f"{_WORKER}.spec_decode.draft_logits:DraftLogitsCache": "",
    f"{_WORKER}.spec_decode.eagle.eagle3_utils:get_eagle3_aux_layers_from_config": "",
    "vllm.v1.core.sched.output:NewRequestData": (
        "req_id prompt_len sampling_params prefill_token_ids num_computed_tokens block_ids lora_request "
        "mm_features prompt_embeds"
    ),
    "vllm.config:SpeculativeConfig": (
        "speculator_options custom_method draft_model_config draft_sample_method rejection_sample_method "
        "enable_adaptive_verification num_speculative_tokens_per_batch_size uses_dynamic_speculative_decoding"
    ),
    "vllm.config:CacheConfig": "block_size enable_prefix_caching kv_sharing_fast_prefill swa_bounded_replay",
    "vllm.config:VllmConfig": "kv_transfer_config",
    "vllm.config:ParallelConfig": "data_parallel_index",
    "vllm.distributed:get_tp_group": "",
    "vllm.utils.gpu_sync_debug:gpu_sync_allowed": "",
}
# The runner passes the first by position, and the second by name.
IN_ORDER = (
    *("self", "input_batch", "attn_metadata", "slot_mappings", "last_hidden_states", "aux_hidden_states"),
    *("num_sampled", "num_rejected", "last_sampled", "next_prefill_tokens", "temperature"),
)
BY_NAME = ("dummy_run", "num_speculative_tokens")
_IMPLEMENTED = {"init_cudagraph_manager", "capture", "propose"}


def missing_parts() -> list[str]:
    missing = []
    for name, members in MEMBERS.items():
        try:
            found = resolve_name(name)
        except (ImportError, AttributeError) as error:
            missing.append(f"{name} ({error})")
            continue
        fields = getattr(found, "__dataclass_fields__", ())
        absent = [member for member in members.split() if member not in fields and not hasattr(found, member)]
        missing += [f"{found.__name__}.{member}" for member in absent]
        if name == _SPECULATOR and "propose" not in absent:
            missing += _changed_calls(found)
    return missing


def _changed_calls(speculator: Any) -> Iterator[str]:
    names = list(signature(speculator.propose).parameters)
    for place, name in enumerate(IN_ORDER):
        if names[place : place + 1] != [name]:
            yield f"{name} as argument {place} of BaseSpeculator.propose"
            break
    yield from (f"the argument {name} of BaseSpeculator.propose" for name in BY_NAME if name not in names)
    for name in sorted(set(getattr(speculator, "__abstractmethods__", ())) - _IMPLEMENTED):
        yield f"a default for BaseSpeculator.{name}"
