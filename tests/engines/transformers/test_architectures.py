"""Each architecture, loaded from a folder, gives transformers' own greedy text with a drafter, or is refused.

Three requests run side by side. Their prompts and answers cross prefill chunks and every threshold of the
small models. Logits are compared too, since a random model's text can survive a wrong one.
"""

import random
from collections import defaultdict

import pytest
import torch
import transformers

from dspark.engines.transformers import Engine
from dspark.engines.transformers.sampling import Sampler
from support.architectures import (
    DYNAMIC,
    LONGROPE,
    SWITCH,
    random_model,
    small_config,
    vision_language_config,
)
from support.targets import ScriptedClient, byte_tokenizer, drafts_from

NEW_TOKENS, CHUNK = 18, 7
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
CONV = {"layer_types": ["conv", "full_attention"] * 2}
SHARED_KV = ALTERNATING | {"num_kv_shared_layers": 2}
PHI = {"original_max_position_embeddings": SWITCH, "rope_parameters": LONGROPE}
NTK = {"max_position_embeddings": SWITCH, "rope_parameters": DYNAMIC}
STEPS = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": SWITCH}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}

AS_THEY_COME = """
    afmoe apertus arcee axk1 axk2 bailing_hybrid bert biogpt bitnet bloom codegen cohere cohere2 cohere2_moe
    deepseek_v2 deepseek_v3 deepseek_v32 diffllama doge dots1 ernie4_5 ernie4_5_moe exaone4 exaone_moe
    falcon falcon_h1 flex_olmo gemma gemma2 glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode
    gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoeshared helium hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hy_v4 inkling_text inkling2_text internlm3 jais2 jetmoe laguna llama llama4_text
    mellum mimo_v2_flash minicpm3 minimax_m2 minimax_m3_vl_text ministral mistral mixtral modernbert-decoder
    mpt nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt persimmon phi phi3 phimoe qwen2
    qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 solar_open stablelm
    cwm starcoder2 vaultgemma xglm youtu
    falcon_mamba jamba longcat_flash mamba moshi qwen4_text
    cpmant minimax openai-gpt prophetnet recurrent_gemma rwkv
"""
# A name is a model type, and after a + what is special.
TEXT = {name: {} for name in AS_THEY_COME.split()} | {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"] * 2,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
    },
    "gemma3_text": ALTERNATING,
    "gemma3n_text": SHARED_KV | {"activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": ALTERNATING,
    "gemma4_text+shared_kv": SHARED_KV,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": LINEAR,
    "kimi_linear": LINEAR,
    "lfm2": CONV,
    "lfm2_moe": CONV,
    "mamba2": {"num_heads": 8},
    "ministral3": {"rope_parameters": STEPS | {"llama_4_scaling_beta": 0.5}},
    "phi3+longrope": PHI,
    "phi3+longrope_unbounded": PHI | {"sliding_window": None},
    "phimoe+longrope": PHI | {"rope_parameters": LONGROPE | {"short_mscale": 1.0, "long_mscale": 1.4}},
    "llama+longrope": {"rope_parameters": LONGROPE},
    "minicpm3+longrope": {"rope_parameters": LONGROPE},
    "llama+dynamic": NTK,
    "llama+stray_window": {"sliding_window": 6},
    "llama+stray_mixed_window": ALTERNATING | {"sliding_window": 6},
    "llama+yarn": {"rope_parameters": STEPS},
    "llama4_text+dynamic": NTK,
    "falcon+dynamic": NTK,
    "falcon+alibi": {"alibi": True},
    "gpt_neox+dynamic": NTK | {"rope_parameters": DYNAMIC | {"partial_rotary_factor": 0.5}},
    "hunyuan_v1_dense+alpha": NTK | {"rope_parameters": DYNAMIC | {"alpha": 10.0}},
    "gemma3_text+by_layer": ALTERNATING
    | NTK
    | {"rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": LONGROPE}},
}
VISION_LANGUAGE = {
    "gemma3": ALTERNATING,
    "gemma4": SHARED_KV,
    "llama4": {},
    "llava": {},
    "mistral3": {},
    "qwen2_5_vl": {"rope_parameters": MROPE},
    "qwen2_5_vl+dynamic": NTK | {"rope_parameters": MROPE | DYNAMIC},
    "qwen3_5": {},
    "qwen3_vl": {"rope_parameters": MROPE},
    "qwen3_vl_moe": {"rope_parameters": MROPE, "moe_intermediate_size": 24},  # its loader goes by shape
}
PLAIN_ONLY = "falcon_mamba gemma3n_text jamba llama+stray_mixed_window longcat_flash mamba qwen4_text"
REFUSED = "cpmant minimax openai-gpt prophetnet recurrent_gemma rwkv"
# In 5.17, Phi's `generate` forgets its text at the switch, and LongRoPE by layer type raises an error.
FAULTY_IN_OLDER_GENERATE = (
    "phi3+longrope",
    "phi3+longrope_unbounded",
    "phimoe+longrope",
    "gemma3_text+by_layer",
)
QUICK = """
    phi3+longrope_unbounded llama+longrope llama+dynamic gemma3_text+by_layer gemma4_text+shared_kv
    llama4_text+dynamic mistral3 llama+stray_window recurrent_gemma
"""


def case(name):
    is_absent = name.partition("+")[0] not in transformers.CONFIG_MAPPING
    marks = [pytest.mark.skipif(is_absent, reason="not in this version of transformers")]
    return pytest.param(name, marks=marks if name in QUICK.split() else [*marks, pytest.mark.slow])


def reference(model, prompt):
    """The answer and its logits, from a model that has read no long text before."""
    ids = torch.tensor([prompt])
    model(ids[:, :1], use_cache=False)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, **options)
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)


@pytest.fixture
def logits_seen(monkeypatch):
    """By prompt, the row that each token was chosen from."""
    seen, choose = defaultdict(list), Sampler.choose

    def watch(sampler, logits, *rest):
        seen[sampler._prompt_index].append(logits)
        return choose(sampler, logits, *rest)

    monkeypatch.setattr(Sampler, "choose", watch)
    return seen


@pytest.mark.parametrize("name", [*map(case, TEXT | VISION_LANGUAGE)])
def test_text_is_transformers_own_or_the_target_is_refused(name, tmp_path, logits_seen):
    if name in FAULTY_IN_OLDER_GENERATE:
        pytest.importorskip("transformers", "5.27")
    build = small_config if name in TEXT else vision_language_config
    model = random_model(build(name.partition("+")[0], **(TEXT | VISION_LANGUAGE)[name]))
    if name in REFUSED.split():
        with pytest.raises(ValueError, match=type(model).__name__):
            Engine(model)
        return
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    rng = random.Random(name)
    prompts = [[rng.randrange(3, 90) for _ in range(length)] for length in (SWITCH + 6, 3, SWITCH)]
    answers, logits = zip(*(reference(model, prompt) for prompt in prompts), strict=True)
    unused = (drafts_from(p + a, (2, 0, 5, 3)) for p, a in zip(prompts, answers, strict=True))
    scripts = defaultdict(unused.__next__)
    client = ScriptedClient(model, lambda step: scripts[step.request_id](step))

    if name in PLAIN_ONLY.split():
        with pytest.raises(ValueError, match=r"cannot verify drafts on this target|cannot tap"):
            Engine(model, client=client)
        client = None
    engine = Engine.load(tmp_path, device="cpu", client=client, prefill_chunk=CHUNK)
    for index, completion in enumerate(engine.generate(prompts, max_new_tokens=NEW_TOKENS, stop_ids=())):
        assert completion.token_ids == answers[index]
        tolerance = 1e-3 * float(logits[index].abs().max())
        torch.testing.assert_close(torch.stack(logits_seen[index]), logits[index], atol=tolerance, rtol=0)
        if client:
            assert not completion.rounds_without_drafts
            assert completion.accepted > NEW_TOKENS // 3
