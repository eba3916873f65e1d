"""A model's generation config. Each setting that changes greedy text is applied or named."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import logits_process as rules

logger = logging.getLogger("dspark.engines")

Rule = Callable[..., Tensor]  # from the history [1, tokens] and scores [1, vocab] to new scores

_APPLIED = """
    bad_words_ids begin_suppress_tokens encoder_no_repeat_ngram_size encoder_repetition_penalty eos_token_id
    exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id min_length min_new_tokens
    no_repeat_ngram_size repetition_penalty sequence_bias stop_strings suppress_tokens
"""
_CALLERS_OWN = """
    max_length max_new_tokens num_return_sequences
    do_sample temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff
"""
_FOR_OTHER_SEARCHES = """
    early_stopping length_penalty num_beam_groups diversity_penalty low_memory
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
    target_lookbehind speculation_type
"""
_SAME_TEXT = """
    bos_token_id pad_token_id decoder_start_token_id renormalize_logits remove_invalid_values
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    use_cache prefill_chunk_size cache_implementation cache_config max_cache_len
    compile_config disable_compile continuous_batching_config transformers_version
"""
_KNOWN = frozenset((_APPLIED + _CALLERS_OWN + _FOR_OTHER_SEARCHES + _SAME_TEXT).split())
_OFF = {"guidance_scale": 1, "num_beams": 1, "penalty_alpha": 0, "token_healing": False}


def warn_of_unapplied_settings(config: Any, rope_follows_length: bool) -> None:
    """Goes by the installed transformers' list, so that a setting newer than this module is named too."""
    unknown = (name for name in vars(GenerationConfig()) if name not in _KNOWN and not name.startswith("_"))
    names = [name for name in unknown if getattr(config, name, None) not in (None, _OFF.get(name))]
    if config.cache_implementation == "quantized":
        names.append("cache_implementation")
    if rope_follows_length:  # then it matters where passes are cut
        names += ["use_cache"] * (config.use_cache is False)
        names += ["prefill_chunk_size"] * bool(config.prefill_chunk_size)
    if names:
        logger.warning(
            "the target's generation config sets %s, which this engine does not apply; "
            "its text may differ from transformers' generate()",
            ", ".join(names),
        )


def history_rules(
    config: Any,
    prompt: Sequence[int],
    *,
    max_new_tokens: int,
    stop_ids: Collection[int],
    repetition_penalty: float | None,
    device: Any,
) -> list[Rule]:
    """What greedy `generate` does to the logits, in its order. `repetition_penalty` replaces the config's."""
    found: list[Rule] = []
    length, stops = len(prompt), sorted(stop_ids)
    prompt_ids: Any = torch.tensor([prompt], device=device)
    if config.sequence_bias:
        found.append(rules.SequenceBiasLogitsProcessor(config.sequence_bias))
    if (penalty := config.encoder_repetition_penalty) not in (None, 1):
        found.append(rules.EncoderRepetitionPenaltyLogitsProcessor(float(penalty), prompt_ids))
    if (penalty := repetition_penalty or config.repetition_penalty) not in (None, 1):
        found.append(rules.RepetitionPenaltyLogitsProcessor(float(penalty)))
    if config.no_repeat_ngram_size:
        found.append(rules.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.encoder_no_repeat_ngram_size:
        found.append(
            rules.EncoderNoRepeatNGramLogitsProcessor(config.encoder_no_repeat_ngram_size, prompt_ids)
        )
    if config.bad_words_ids:
        found.append(rules.NoBadWordsLogitsProcessor(config.bad_words_ids, stops or None))
    least = config.min_length if config.min_new_tokens is None else length + config.min_new_tokens
    if stops and (least or 0) > length:
        found.append(rules.MinLengthLogitsProcessor(least, stops, device))
    if config.forced_bos_token_id is not None:
        found.append(rules.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id))
    if (forced := config.forced_eos_token_id) is not None:
        found.append(rules.ForcedEOSTokenLogitsProcessor(length + max_new_tokens, forced, device))
    if stops and (decay := config.exponential_decay_length_penalty):
        found.append(rules.ExponentialDecayLengthPenalty(decay, stops, length))
    if config.suppress_tokens:
        found.append(rules.SuppressTokensLogitsProcessor(config.suppress_tokens, device))
    if config.begin_suppress_tokens:
        begin = length + (length == 1 and config.forced_bos_token_id is not None)
        found.append(rules.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, begin, device))
    return found
