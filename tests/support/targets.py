"""Tiny random targets, and a stand-in for the client whose drafts follow a script."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from dspark.client import Draft, Status
from support.checkpoints import write_tiny_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # large enough that the text depends on its context
    "bos_token_id": None,
    "tie_word_embeddings": False,
    "eos_token_id": None,
    "pad_token_id": None,
}
_KINDS = {
    "llama": ("llama", {}),
    "sliding": ("mistral", {"sliding_window": 4}),
    "mixed": (
        "qwen3",
        {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "hybrid": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 6,
        },
    ),
}


def tiny_target(kind="llama", **settings):
    """`kind` is one of the names above, or any of transformers' model types."""
    if kind in ("hybrid", "deepseek_v4"):  # older versions can't roll their caches back, and we refuse them
        pytest.importorskip("transformers", "5.27")
    model_type, extra = _KINDS.get(kind, (kind, {}))
    config = transformers.AutoConfig.for_model(model_type, **{**_SIZES, **extra, **settings})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.fill_(-5.0)  # slow decay, since fast decay hides a stale state
    return model


def byte_tokenizer():
    """One token a byte, so most characters outside ASCII span tokens. Id 256 is the stop token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<stop>")


def greedy_reference(model, prompt, max_new_tokens):
    """transformers' own answer."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_new_tokens
    )
    return output[0, len(prompt) :].tolist()


class ScriptedClient:
    """Answers each step with `script(step)`: a list of drafts, or a status that says why there are none."""

    def __init__(self, model, script, **info):
        config = model.config.get_text_config(decoder=True)
        self.handshake = SimpleNamespace(
            **{
                "identity": "scripted",
                "fingerprint": None,
                "calibration": None,
                "calibration_biases": None,
                "first_draft_row": 0,
                "target": None,
                "hidden_size": config.hidden_size,
                "vocab_size": config.vocab_size,
                "target_layers": config.num_hidden_layers,
                "tap_layers": (1, config.num_hidden_layers),
                "window": 16,
                "window_is_limit": False,
                "block_size": 5,
                "depths": (4, 5),
                **info,
            }
        )
        self.handshake.tap_width = len(self.handshake.tap_layers) * self.handshake.hidden_size
        self.script, self.up, self.timeout = script, True, 1.0
        self.confidences = [0.9, 0.8, 0.5, 0.5, 0.25]
        self.calls, self.released = [], []

    @property
    def info(self):
        return self.handshake if self.up else None

    def wait_ready(self, seconds):
        if not self.up:
            raise TimeoutError("no sidecar answered")
        return self.handshake

    def step(self, steps):
        self.calls.append(steps)
        replies = [self.script(step) for step in steps]
        return [self._draft(each) for each in replies]

    def _draft(self, reply):
        if isinstance(reply, str):
            return Draft(Status(reply))
        return Draft(Status.OK, reply, self.confidences[: len(reply)], [2.0] * len(reply), seconds=0.25)

    def release(self, request_id):
        self.released.append(request_id)


def drafts_from(text, right=(5,), depth=5):
    """A script that knows the whole `text`. Round by round, `right` says how many of its drafts are right.

    An entry that is a string is a status instead. The entries repeat.
    """
    rounds = []

    def script(step):
        count = right[len(rounds) % len(right)]
        rounds.append(count)
        if isinstance(count, str):
            return count
        start = step.position + len(step.taps) + 1
        truth = [*text[start : start + depth], *[0] * depth][:depth]
        return [token if index < count else token ^ 1 for index, token in enumerate(truth)]

    return script


TINY_PAIR = {"vocab_size": 512, "hidden_size": 128, "target_layers": 4, "tap_layers": (1, 2, 3)}


def write_tiny_pair(folder):
    """Folders of a random target and of a random drafter that fits it."""
    target = folder / "target"
    tiny_target(vocab_size=512, hidden_size=128, num_hidden_layers=4).save_pretrained(target)
    byte_tokenizer().save_pretrained(target)
    return target, write_tiny_checkpoint(folder / "drafter", **TINY_PAIR)
