"""Remakes the bundled recording: `python -m dspark.tools.bench.record_text`. It downloads the target."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ...drafter.checkpoint.reading import Checkpoint
from ...drafter.checks.real_text import BUNDLED_RECORDING, Passage, RealText

_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LICENCE = "Apache-2.0"
_PROMPTS = (
    "A crate holds 24 jars. How many jars are in 15 crates? Show each step.",
    "Write a Python function that merges two sorted lists.",
    "Explain why backups should be tested.",
)
_ANSWER_TOKENS = 80


@torch.inference_mode()
def record_text() -> RealText:
    """By transformers alone, in float32, so that the recording owes nothing to our engine."""
    config = Checkpoint("demo").config
    tokenizer: Any = AutoTokenizer.from_pretrained(_TARGET)
    model: Any = AutoModelForCausalLM.from_pretrained(_TARGET, dtype=torch.float32)
    passages = []
    for prompt in _PROMPTS:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**chat, do_sample=False, max_new_tokens=_ANSWER_TOKENS)
        entering = model(tokens[:, :-1], output_hidden_states=True).hidden_states
        taps = torch.cat([entering[layer][0] for layer in config.tap_layers], 1)
        passages.append(Passage(tokens[0], taps.bfloat16(), chat["input_ids"].shape[1]))
    anchors = [passage.tokens[passage.prompt_length :] for passage in passages]
    ids = torch.cat([torch.tensor([config.noise_token]), *anchors]).unique()
    rows = model.get_input_embeddings().weight[ids].bfloat16()  # exact: the target is stored in bf16
    return RealText(_TARGET, _LICENCE, config.vocab_size, passages, ids, rows)


if __name__ == "__main__":
    record_text().write(BUNDLED_RECORDING)
