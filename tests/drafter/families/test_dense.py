"""What the dense golden files leave out: other heads, scaled RoPE, the window limit and borrowing."""

import json
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding, apply_rotary_pos_emb

from dspark.drafter import CheckpointError, Drafter, DraftSampling
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.drafter.families.dense.attention import AttentionSpec
from dspark.drafter.families.dense.rotary import Rotary
from dspark.drafter.families.recognition import config_document
from support.checkpoints import FULL_DENSE, tiny_tensors, write_checkpoint
from support.drafting import assert_same_bits, assert_same_values, feed, fields, random_taps
from support.replay import capture_with_recorder


def build(folder, device="cpu", **changes):
    config = replace(FULL_DENSE, **changes)
    tensors = tiny_tensors(config, dense=True)
    drafter = Drafter.load(write_checkpoint(folder, tensors, config), device, "float32", slots=3, window=32)
    feed(drafter, 0, random_taps(9))
    return drafter, {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


def heads_by_the_book(weights, kind, reads_markov, hidden, anchor, forced=None):
    """One request's ids, confidences and logits, a row at a time."""

    def affine(name, *inputs):
        return weights[f"{name}.weight"] @ torch.cat(inputs) + weights[f"{name}.bias"]

    token, state, rows = anchor, torch.zeros(32), []
    for index, h in enumerate(hidden):
        logits, e = weights["lm_head.weight"] @ h, torch.zeros(0)
        if kind != "none":
            e = feature = weights["markov_head.markov_w1.weight"][token]
            if kind == "gated":
                feature = e * affine("markov_head.gate_proj", h, e).sigmoid()
            elif kind == "rnn":
                g, u, o = affine("markov_head.joint_proj", state, e, h).chunk(3)
                feature, state = o.tanh(), g.sigmoid() * state + (1 - g.sigmoid()) * u.tanh()
            logits = logits + weights["markov_head.markov_w2.weight"] @ feature
        token = logits.argmax() + (weights["d2t"][logits.argmax()] if "d2t" in weights else 0)
        token = token if forced is None else forced[index]
        if "confidence_head.proj.weight" in weights:
            confidence = affine("confidence_head.proj", h, e if reads_markov else e[:0]).sigmoid()[0]
        else:
            confidence = -logits.topk(2).values.softmax(0).diff()[0]
        rows.append((token, confidence, logits))
    return [torch.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize(
    ("kind", "confidence", "pruned", "first_draft_row"),
    [
        ("vanilla", "hidden", None, 0),
        ("vanilla", None, 200, 1),
        ("gated", "both", 200, 0),
        ("gated", None, None, 1),
        ("rnn", "both", None, 1),
        ("rnn", "hidden", 200, 0),
        ("none", "hidden", 200, 0),
        ("none", None, None, 1),
    ],
)
def test_each_head_follows_its_formula(tmp_path, device, kind, confidence, pruned, first_draft_row):
    drafter, weights = build(
        tmp_path,
        device,
        markov_kind=kind,
        markov_rank=0 if kind == "none" else 32,
        confidence_head=confidence is not None,
        confidence_reads_markov=confidence == "both",
        pruned_vocab_size=pruned,
        first_draft_row=first_draft_row,
    )
    trace = {name: value[0].cpu() for name, value in drafter.trace([0], [7], [8]).items()}
    assert len(trace["ids"]) == 5 - first_draft_row
    sizes = {"batch_sizes": (2,), "depths": (5,), "insert_rows": (), "sampled": True}
    capture_with_recorder(drafter, **sizes) if device == "cpu" else drafter.capture(**sizes)
    for sampling in (None, [None, DraftSampling(temperature=2.0, seed=1)]):
        out = fields(drafter.draft([1, 0], [3, 7], [-1, 8], sampling=sampling), 1)
        assert torch.equal(out[0], trace["ids"]) == (sampling is None)
        ids, confidences, logits = heads_by_the_book(
            weights, kind, confidence == "both", trace["head_hidden"], 7, sampling and out[0]
        )
        assert_same_values(out, [ids, confidences, -logits.topk(2).values.diff()[:, 0]])
        if sampling is None:
            torch.testing.assert_close(trace["logits"], logits, atol=1e-4, rtol=0)
    drafter.self_check()


def test_a_block_whose_anchor_row_is_unused_has_one_draft_fewer(tmp_path):
    drafter, _ = build(tmp_path, first_draft_row=1)
    drafter.capture()
    assert (drafter.depths, drafter.has_graph(1, 5, 4), drafter.has_graph(1, 5, 5)) == ((4, 5), True, False)
    assert drafter.draft([0], [7], [8], depth=2).ids.shape == (1, 1)
    for options in ({"n_out": 5}, {"depth": 1}):
        with pytest.raises(ValueError, match="must be a whole number from"):
            drafter.draft([0], [7], [8], **options)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 10240},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 8192},
    ],
)
def test_scaled_rope_turns_keys_as_transformers_does(tmp_path, scaling):
    parameters = scaling | {"rope_theta": 5e5}
    drafter, weights = build(tmp_path, rotary=Rotary((), 1.0, parameters))
    taps, positions = random_taps(4), torch.arange(20_000, 20_004)
    feed(drafter, 1, taps, start=20_000)
    stored = drafter.trace([1], [7], [20_003])["stage0.context_kv"][0, -4:, :128]

    keys = (drafter.main_x(taps) @ weights["layers.0.self_attn.k_proj.weight"].T).view(1, 4, 2, 64)
    keys = torch.nn.functional.rms_norm(keys, (64,), weights["layers.0.self_attn.k_norm.weight"], 1e-6)
    config = Qwen3Config(head_dim=64, max_position_embeddings=40960, rope_parameters=parameters)
    cos, sin = Qwen3RotaryEmbedding(config)(keys, positions[None])
    expected, _ = apply_rotary_pos_emb(keys, keys, cos, sin, unsqueeze_dim=2)
    torch.testing.assert_close(stored, expected.reshape(4, 128), atol=1e-4, rtol=0)


def test_past_the_window_limit_the_oldest_rows_go(tmp_path):
    folder, taps = write_checkpoint(tmp_path, tiny_tensors(FULL_DENSE), FULL_DENSE), random_taps(50)
    short, long = (Drafter.load(folder, slots=1, window=rows) for rows in (20, 64))
    for drafter in (short, long):
        feed(drafter, 0, taps)
    assert (short.held_range(0), long.held_range(0)) == (range(30, 50), range(50))
    limited = fields(short.draft([0], [7], [49]))
    assert_same_values(limited, fields(long.draft([0], [7], [49], context_start=[30])))
    assert not torch.allclose(limited[2], fields(long.draft([0], [7], [49]))[2], atol=1e-3)
    assert short.info.window_is_limit
    assert short.pages.total - short.pages.free == 3  # positions 16 to 63


@pytest.mark.parametrize(
    ("sliding_windows", "options", "window", "is_limit"),
    [
        ((None, 6), {}, FULL_DENSE.max_positions, True),
        ((None, 6), {"max_model_len": 100}, 100, True),
        ((6, 6), {"window": 500}, 6, False),
        ((6, 6), {"window": 4}, 4, True),
    ],
)
def test_no_more_rows_are_kept_than_can_be_used(tmp_path, sliding_windows, options, window, is_limit):
    config = replace(FULL_DENSE, sliding_windows=sliding_windows)
    info = Drafter.load(write_checkpoint(tmp_path, tiny_tensors(config), config), slots=1, **options).info
    assert (info.window, info.window_is_limit) == (window, is_limit)


def test_options_of_another_family_are_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match="window is fixed at 16"):
        Drafter.load(tiny, window=8)
    with pytest.raises(ValueError, match="KV format must be none"):
        Drafter.load(write_checkpoint(tmp_path, tiny_tensors(FULL_DENSE), FULL_DENSE), kv_format="v4")


def test_an_mlp_beyond_fp16s_range_survives_exl3(tmp_path):
    tensors = tiny_tensors(FULL_DENSE)
    tensors["layers.0.post_attention_layernorm.weight"] *= 1024
    folder = write_checkpoint(tmp_path, tensors, FULL_DENSE)
    wide, narrow = (
        Drafter.load(folder, dtype=dtype, slots=1, window=8).trace([0], [7], [-1])["stage0.ffn_out"]
        for dtype in ("float32", "bfloat16")
    )
    assert wide.abs().max() > 65504 * 10
    assert (narrow - wide).norm() < 0.05 * wide.norm()


class Borrower:
    """A whole drafter, the same one without its embedding and head, and a target that has them."""

    def __init__(self, root, pruned=None):
        self.root, self.config = root, replace(FULL_DENSE, verifier="target", pruned_vocab_size=pruned)
        self.own = tiny_tensors(self.config, dense=True)
        self.embedding = self.own.pop("embed_tokens.weight")
        self.head = torch.randn(512, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
        del self.own["lm_head.weight"]
        self.folder = write_checkpoint(root / "drafter", self.own, replace(self.config, target_layers=None))

    def target(self, tensors, where="drafter/target", **config):
        folder = self.root / where
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 4} | config))
        shards = {name: f"{index}.safetensors" for index, name in enumerate(tensors)}
        for name, shard in shards.items():
            save_file({name: tensors[name]}, folder / shard)
        index = {"weight_map": shards | {"model.layers.0.weight": "absent.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder

    def check(self, head, **options):
        rows = torch.arange(len(self.own["d2t"])) + self.own["d2t"] if "d2t" in self.own else slice(None)
        tensors = self.own | {"embed_tokens.weight": self.embedding, "lm_head.weight": head[rows].clone()}
        whole = Drafter.load(write_checkpoint(self.root / "whole", tensors, self.config), window=8)
        borrower = Drafter.load(self.folder, window=8, **options)
        assert (borrower.info.identity, borrower.info.target_layers) == (whole.info.identity, 4)
        assert_same_bits(*(fields(drafter.draft([0], [7], [-1])) for drafter in (borrower, whole)))


@pytest.mark.parametrize("pruned", [None, 200])
def test_a_padded_multimodal_target_lends_its_embedding_and_head(tmp_path, pruned):
    case = Borrower(tmp_path, pruned)
    lent = {"model.language_model.embed_tokens.weight": case.embedding, "lm_head.weight": case.head}
    padded = {name: torch.cat([tensor, tensor[:8]]) for name, tensor in lent.items()}
    case.target(padded, num_hidden_layers=None, text_config={"num_hidden_layers": 4})
    case.check(case.head)


def test_a_tied_target_given_by_option_lends_its_embedding_twice(tmp_path):
    case = Borrower(tmp_path)
    folder = case.target({"model.embed_tokens.weight": case.embedding}, "elsewhere", tie_word_embeddings=True)
    case.check(case.embedding, target=folder)


def test_a_copys_config_drops_a_saved_target_that_was_overridden(tmp_path):
    case = Borrower(tmp_path)
    folder = case.target({"model.embed_tokens.weight": case.embedding})
    saved = {"dspark_conventions": {"format_version": 1, "target": "gone"}}
    document = config_document(replace(case.config, verifier=str(folder.resolve())))
    (case.folder / "config.json").write_text(json.dumps(document | saved))
    assert Checkpoint(case.folder, target=folder).portable_document() == document


def test_the_targets_embedding_replaces_a_quantised_one(tmp_path):
    case = Borrower(tmp_path)
    case.target({"model.embed_tokens.weight": case.embedding})
    coded = {f"embed_tokens.{name}": torch.ones(4, dtype=torch.int16) for name in ("trellis", "signs")}
    write_checkpoint(case.folder, case.own | coded, case.config)
    case.check(case.embedding)


def test_only_the_lent_shards_are_fetched_from_a_hub(tmp_path, monkeypatch):
    case, asked = Borrower(tmp_path), set()
    folder = case.target({"model.embed_tokens.weight": case.embedding, "lm_head.weight": case.head}, "hub")

    def download(repo, name, revision):
        asked.add(name)
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    case.check(case.head, target="owner/target")
    assert asked == {"config.json", "model.safetensors.index.json", "0.safetensors", "1.safetensors"}


@pytest.mark.parametrize(
    ("width", "config", "message"),
    [
        (None, {}, "takes its embedding and head from its target, but .*; name the target with --target"),
        (64, {}, r"embed_tokens.weight has shape \[512, 64\].*the right target"),
        (128, {"tie_word_embeddings": False}, "lm_head.weight is missing from"),
        (128, {"num_hidden_layers": 2}, "has 2 layers, and it taps layer 3"),
    ],
)
def test_a_wrong_target_is_explained(tmp_path, width, config, message):
    case = Borrower(tmp_path)
    if width:
        case.target({"model.embed_tokens.weight": case.embedding[:, :width].contiguous()}, **config)
    with pytest.raises(CheckpointError, match=message):
        Drafter.load(case.folder)


def test_another_model_of_the_same_width_is_no_target(tmp_path):
    case = Borrower(tmp_path)
    case.target({"model.embed_tokens.weight": case.embedding.repeat(4, 1)})
    with pytest.raises(CheckpointError, match=r"has shape \[2048, 128\]"):
        Drafter.load(case.folder)
    write_checkpoint(case.folder, case.own, replace(case.config, target_layers=6))
    with pytest.raises(CheckpointError, match="has 4 layers, and it was trained for a target of 6"):
        Drafter.load(case.folder)


def test_a_head_under_another_name_is_not_taken_for_a_tied_one(tmp_path):
    case = Borrower(tmp_path, pruned=200)
    decoy = {"mtp.embed_tokens.weight": case.head, "layers.0.output.weight": case.embedding}
    case.target(decoy | {"thinker.model.embed_tokens.weight": case.embedding, "output.weight": case.head})
    case.check(case.head)
    with torch.device("meta"):
        assert Drafter.load(case.folder, window=8).info.device == "cpu"


def test_a_causal_block_hides_later_rows_in_full_layers_too(tmp_path):
    drafter, _ = build(tmp_path, attention=AttentionSpec(full_causal=True))
    assert_same_values(
        fields(drafter.draft([0], [7], [8], depth=3)), fields(drafter.draft([0], [7], [8], n_out=3))
    )


def test_a_vocabulary_map_that_contradicts_itself_is_refused(tmp_path):
    config = replace(FULL_DENSE, pruned_vocab_size=256)
    tensors = tiny_tensors(config) | {"t2d": torch.arange(512) % 2 == 1}
    with pytest.raises(CheckpointError, match="t2d marks other tokens"):
        Drafter.load(write_checkpoint(tmp_path, tensors, config), window=8)
