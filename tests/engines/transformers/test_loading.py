"""A folder gives its own weights and settings, whole, or an error that names the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from dspark.engines.transformers import Engine
from support.targets import byte_tokenizer, greedy_reference, tiny_target

QUERY = "model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def model():
    return tiny_target()


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def edit(folder, add=(), remove=(), **config):
    tensors = load_file(folder / "model.safetensors") | {name: torch.ones(2) for name in add}
    kept = {name: each.clone() for name, each in tensors.items() if name not in remove}
    save_file(kept, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "exl3"}}, "says 'EXL3', a format that"),
        ({"remove": [f"{QUERY}.weight"], "add": [f"{QUERY}.trellis"]}, "missing.*q_proj.weight.*in EXL3"),
        ({"remove": ["lm_head.weight"]}, "missing weights: 'lm_head.weight'"),
        ({"add": [f"{QUERY}.weight"]}, "another shape.*q_proj.weight"),
        ({"add": [f"{QUERY}.weight_scale"]}, "does not read.*weight_scale"),
        ({"add": ["model.layers.0.self_attn.q_norm.weight"]}, "does not read.*q_norm"),
        ({"add": ["lm_head.bias"]}, "does not read: 'lm_head.bias'"),
        ({"num_hidden_layers": 2}, "does not read: 'model.layers.2.* and 6 more"),
        ({"model_type": "vit"}, "no model of type 'vit' that generates text"),
    ],
)
def test_a_target_that_would_load_in_part_is_refused(folder, change, message):
    edit(folder, **change)
    with pytest.raises(ValueError, match=f"cannot load the target .*{message}"):
        Engine.load(folder, device="cpu")


def test_tensors_that_text_does_not_need_may_go_unread(folder, model):
    extras = ["model.visual.blocks.0.weight", "mtp.fc.weight", "model.layers.3.eh_proj.weight"]
    edit(folder, [*extras, "model.layers.0.self_attn.k_scale"], num_nextn_predict_layers=1)
    [completion] = Engine.load(folder, device="cpu").generate([[3, 4]], max_new_tokens=4)
    assert completion.token_ids == greedy_reference(model, [3, 4], 4)


@pytest.mark.parametrize(
    ("name", "message"),
    [("generation_config.json", "not a valid JSON"), ("model.safetensors", "header")],
)
def test_a_file_that_was_cut_off_is_an_error(folder, name, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:20])
    with pytest.raises((ValueError, OSError), match=message):
        Engine.load(folder, device="cpu")


def test_a_processors_chat_template_is_used(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    assert Engine.load(folder, device="cpu").tokenizer.chat_template.endswith("!")
