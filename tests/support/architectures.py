"""Any of transformers' architectures as a small random model, with every length threshold brought near."""

from copy import deepcopy

import torch
import transformers

# Each value goes to whichever of its names a config has.
_SMALL = [
    (96, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (32, "hidden_size n_embd d_model embed_dim word_embed_proj_dim lru_width"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads swa_num_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (8, "head_dim global_head_dim swa_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim kv_channels"),
    (4, "rotary_dim"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank index_head_dim hidden_size_per_layer_input"),
    (48, "intermediate_size intermediate_size_mlp dense_intermediate_size"),
    (48, "ffn_dim ffn_hidden_size decoder_ffn_dim"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (16, "moe_shared_expert_intermediate_size expert_ffn_hidden_size"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk o_groups"),
    (32, "index_n_heads"),  # with few, their ReLUs give ties at zero, which top-k breaks at will
    (1, "n_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups n_shared_experts"),
    (1, "num_expert_group"),
    (2, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size"),
    (64, "mamba_d_ssm"),
    (128, "max_position_embeddings n_positions max_seq_len"),
    (0, "pad_token_id bos_token_id eos_token_id"),
    (0.2, "initializer_range init_std"),
    (True, "is_decoder use_cache use_sliding_window"),
    (2, "max_window_layers attn_layer_period layer_group_size"),
    (1, "attn_layer_offset"),
    # Thresholds.
    (6, "sliding_window sliding_window_size window_size attention_window_size"),
    (8, "attention_chunk_size chunk_size mamba_chunk_size"),
    (10, "floor_scale log_scaling_n_floor rel_extent"),
    (12, "index_topk keep_window_size"),
]
SWITCH = 16  # where RoPE changes
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": SWITCH,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 5.0, 9.0, 13.0],
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}


def small_settings(model_type, **settings):
    fields = transformers.CONFIG_MAPPING[model_type]().to_dict()
    small = {name: value for value, names in _SMALL for name in names.split() if name in fields}
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        small["num_key_value_heads"] = 4  # latent attention has no groups
    return small | deepcopy(settings)  # configs write into their sections


def small_config(model_type, **settings):
    return transformers.AutoConfig.for_model(model_type, **small_settings(model_type, **settings))


def vision_language_config(model_type, **text_settings):
    """A small language model beside towers of one narrow layer."""
    tower = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "embed_dim": 32}
    tower |= {"num_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    tower |= {"out_hidden_size": 32, "deepstack_visual_indexes": [], "position_embedding_size": 16}
    tower |= {"projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32}
    default = transformers.CONFIG_MAPPING[model_type]()
    text_type, vision = default.text_config.model_type, default.vision_config
    fields = vision.to_dict() if vision else tower
    return transformers.AutoConfig.for_model(
        model_type,
        text_config=small_settings(text_type, **text_settings) | {"model_type": text_type},
        vision_config={name: tower.get(name, value) for name, value in fields.items()},
    )


def random_model(config):
    is_whole = "vision_config" in vars(config)
    auto = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config).eval().requires_grad_(False)
    model.generation_config.eos_token_id = None
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.fill_(-5.0)  # slow decay, since fast decay hides a stale state
        elif not parameter.any():
            parameter.normal_(std=0.1)  # a gate at zero would hide what is behind it
    return model
