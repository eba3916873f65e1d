"""`vllm serve` on two tensor-parallel ranks, with sampled drafts. A tiny target affords many draws."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from support.fake_drafter import VOCAB, FakeDrafter
from support.sidecar import ThreadSidecar, ipc_endpoint, wait_until
from support.vllm_process import VllmProcess
from support.vllm_server import VllmServer, total

HIDDEN, TEMPERATURE = 64, 0.25
TOKENS = [0, 1, 2, 3]  # all that the target may write, the padding among them
CHANCES = np.array([0.1, 0.6, 0.3])  # of the drafts, which are never the last token
PROMPT = [500, 600, 700]


class LoadedDice(FakeDrafter):
    def draft(self, slots, anchors, last_positions, depth=None, n_out=None, sampling=None):
        output = super().draft(slots, anchors, last_positions, depth, n_out)
        shape = output.ids.shape
        output.ids = np.broadcast_to(np.array(anchors)[:, None], shape).copy()
        if sampling:
            output.ids = np.array(
                [np.random.default_rng(each.seed).choice(3, shape[1], p=CHANCES) for each in sampling]
            )
            output.candidate_ids = np.tile(np.arange(3), (*shape, 1))
            output.candidate_probabilities = np.tile(CHANCES, (*shape, 1))
        return output


def speculation(endpoint, **options):
    config = {"method": "dspark_sidecar", "num_speculative_tokens": 2, "draft_sample_method": "probabilistic"}
    return config | {"speculator_options": {"endpoint": endpoint, "timeout": 10, **options}}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": 64, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=VOCAB - 1))
    model.save_pretrained(folder := tmp_path_factory.mktemp("target"))
    model.folder = str(folder)
    return model


def logits_along(target, texts):
    """[texts, tokens, 4], from transformers."""
    with torch.inference_mode():
        logits = target(torch.tensor([PROMPT + text for text in texts])).logits
    return logits[:, len(PROMPT) - 1 : -1, TOKENS]


@pytest.fixture(scope="module")
def run(target):
    def complete(**options):
        body = {"prompt": PROMPT, "max_tokens": 12, "allowed_token_ids": TOKENS, "return_token_ids": True}
        reply = server.post("/v1/completions", **body | {"temperature": TEMPERATURE} | options)
        return [choice["token_ids"] for choice in sorted(reply["choices"], key=lambda each: each["index"])]

    drafter = LoadedDice(width=2 * HIDDEN, slots=16)
    drafter.nan_anchor = 3  # so padding comes between drafts
    with ipc_endpoint() as endpoint, ThreadSidecar(drafter, endpoint) as sidecar:
        config = speculation(endpoint, metrics=0)
        engine = {
            "tensor_parallel_size": 2,
            "max_model_len": 32,
            "max_num_seqs": 16,
            "async_scheduling": True,
        }
        with VllmServer(
            target.folder, skip_tokenizer_init=True, speculative_config=config, **engine
        ) as server:
            server.wait_ready()
            run = SimpleNamespace(drafted=complete(seed=0, n=32), metrics=server.metrics())
            run.again, run.greedy = complete(seed=0, n=2), complete(temperature=0)
            sidecar.stop()
            run.padded, run.seed_in_outage = complete(seed=1000, n=12), complete(seed=0, n=2)
            sidecar.start()
            drafted = server.metrics()["rounds_total", "ok"]
            wait_until(lambda: complete(max_tokens=2) and server.metrics()["rounds_total", "ok"] > drafted)
            run.last_metrics, run.log = server.metrics(), server.log()
            return run


def test_greedy_text_on_two_ranks_equals_plain_decoding_and_one_rank_asks(run, target):
    assert run.greedy == logits_along(target, run.greedy).argmax(-1).tolist()
    assert "Worker_TP1" in run.log
    assert run.log.count("sidecar ready") == 1


def check_distribution(target, texts):
    chances = (logits_along(target, texts) / TEMPERATURE).softmax(-1).flatten(0, 1)
    counts = torch.tensor(texts).flatten().bincount(minlength=len(TOKENS))
    deviations = (counts - chances.sum(0)) / (chances * (1 - chances)).sum(0).sqrt()
    print(f"{counts.tolist()} of each token, {deviations.tolist()} standard deviations off")
    assert deviations.abs().max() < 3


def test_many_draws_on_one_rank_of_the_older_release_have_the_targets_distribution(target):
    with ThreadSidecar(LoadedDice(width=2 * HIDDEN, slots=16)) as sidecar, VllmProcess("0.35") as vllm:
        sidecar.drafter.nan_anchor = 3
        engine = {
            "model": target.folder,
            "skip_tokenizer_init": True,
            "max_model_len": 32,
            "max_num_seqs": 16,
        }
        vllm.call("start", **engine, speculative_config=speculation(sidecar.endpoint))
        sampling = {"temperature": TEMPERATURE, "max_tokens": 12, "allowed_token_ids": TOKENS}
        for seed in range(2000, 2160):
            vllm.call("add", name=str(seed), prompt=PROMPT, seed=seed, **sampling)
        vllm.finish()
        assert vllm.call("rounds").keys() == {"ok", "non_finite"}
    check_distribution(target, list(vllm.tokens.values()))


@pytest.mark.parametrize("scene", ["drafted", "padded"])
def test_tokens_have_the_targets_distribution(run, target, scene):
    check_distribution(target, getattr(run, scene))
    assert run.metrics["rounds_total", "non_finite"] > 20 < run.last_metrics["rounds_total", "unavailable"]


def test_drafts_are_accepted_as_sampled_ones_and_not_as_certain_ones(run, target):
    chances = (logits_along(target, run.drafted) / TEMPERATURE).softmax(-1).numpy()[..., :3]
    as_sampled, as_certain = np.minimum(chances, CHANCES).sum(-1).mean(), (chances @ CHANCES).mean()
    share = total(run.metrics, "accepted_drafts_total", "0") / total(
        run.metrics, "verified_drafts_total", "0"
    )
    print(
        f"first drafts accepted: {share:.2f}; expected {as_sampled:.2f}, or {as_certain:.2f} without logits"
    )
    assert share == pytest.approx(as_sampled, abs=(as_sampled - as_certain) / 2)


def test_a_seed_repeats_its_text_only_while_the_drafts_repeat(run):
    assert run.again == run.drafted[:2] != run.seed_in_outage
