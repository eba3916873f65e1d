"""The method's part of vLLM's speculative config. vLLM imports this in every process that holds one."""

import copy
import logging
import sys
from typing import Any

from vllm import envs
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from ..fit import TargetShape
from .handshake import negotiate, saved_path
from .setup import Options, Plan

_EXACT_METHODS = ("standard", "block")


class SidecarConfig(SpeculatorConfig):
    speculator_class = f"{__package__}.speculator.SidecarSpeculator"
    supported_options = frozenset({"speculator_options", "draft_temperature_scale"})
    adaptive_verification_uses_draft_logits = False
    # uses_target_hidden_states stays False: the last pipeline stage would load an embedding for the drafter.
    # max_model_len stays None: vLLM would cut the target's context down to the drafter's.

    @classmethod
    def configure(cls, spec: Any) -> None:
        share_log()
        _refuse_unusable_settings(spec)
        super().configure(spec)
        options = Options.parse(spec.speculator_options)
        if options.shadow:
            _verify_nothing(spec)
        saved = saved_path(envs.VLLM_CACHE_ROOT, spec.target_model_config.model, options)
        plan = negotiate(options, _shape(spec.target_model_config), spec.num_speculative_tokens, saved)
        spec.num_speculative_tokens = plan.num_drafts
        # The runner reads the layers from here. Copies, so that the target's own config stays as it is.
        spec.draft_model_config = copy.copy(spec.target_model_config)
        spec.draft_model_config.hf_config = copy.copy(spec.target_model_config.hf_config)
        spec.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids = list(plan.layers)
        if _is_v41(spec):  # it skips the taps before its own last window, unless the drafter's is longer
            spec.draft_model_config.hf_config.sliding_window = plan.window
        if spec.target_parallel_config.pipeline_parallel_size > 1:
            spec.method = spec.custom_method  # vLLM leaves it None, yet asserts a name before it relays taps

    @property
    def uses_aux_hidden_states(self) -> bool:
        return True


def read_plan(spec: Any) -> Plan:
    """What `configure` settled, in whichever process the config has reached since."""
    true_rows = sys.maxsize
    if _is_v41(spec):
        own = spec.target_model_config.hf_config.sliding_window
        true_rows = own if spec.draft_model_config.hf_config.sliding_window <= own else true_rows
    scale = getattr(spec, "draft_temperature_scale", None) or 1.0  # vLLM 0.35 has none
    return Plan(
        target=_shape(spec.target_model_config),
        layers=tuple(spec.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids),
        num_drafts=spec.num_speculative_tokens,
        name=spec.target_model_config.model,
        max_model_len=spec.target_model_config.max_model_len,
        true_rows=true_rows,
        temperature_scale=scale if spec.draft_sample_method == "probabilistic" else 0.0,
    )


def share_log() -> None:
    """Sends our lines where vLLM's go, unless the user's logging config has a place for them."""
    ours, theirs = logging.getLogger("dspark"), logging.getLogger("vllm")
    if not ours.handlers and theirs.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(ours.level or theirs.level)


def _shape(model_config: Any) -> TargetShape:
    return TargetShape(
        hidden_size=model_config.get_hidden_size(),
        vocab_size=model_config.get_vocab_size(),
        layers=model_config.get_total_num_hidden_layers(),
    )


def _is_v41(spec: Any) -> bool:
    return spec.target_model_config.hf_config.model_type == "deepseek_v41"


def _verify_nothing(spec: Any) -> None:
    """vLLM wants at least one speculative token, but lets a schedule by batch size use none of them.

    The settings for going live are overridden, not refused, so that one option switches between the two.
    """
    spec.num_speculative_tokens = 1
    spec.num_speculative_tokens_per_batch_size = [(1, 1, 0)]  # the last range carries on
    spec.enable_adaptive_verification = False
    spec.draft_sample_method = "greedy"


def _refuse_unusable_settings(spec: Any) -> None:
    method = spec.custom_method
    if spec.model is not None:
        raise ValueError(f"{method} takes no model: give the drafter's checkpoint to `dspark serve`")
    if spec.rejection_sample_method not in _EXACT_METHODS:
        raise ValueError(
            f"{method} needs a rejection_sample_method of {' or '.join(_EXACT_METHODS)}: "
            f"{spec.rejection_sample_method} can accept wrong drafts, and so put padding into the output"
        )
    if _is_v41(spec) and spec.target_parallel_config.pipeline_parallel_size > 1:
        raise ValueError(
            f"{method} cannot serve DeepSeek-V4.1 under pipeline parallelism: vLLM doesn't pass its taps "
            "between stages. Use tensor or data parallelism"
        )
