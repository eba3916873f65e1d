"""Replays recorded vLLM runs through the plugin, and works out the right drafts from their texts."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from dspark.engines.fit import TargetShape
from dspark.engines.vllm.proposer import Proposer
from dspark.engines.vllm.setup import Options, Plan
from support.fake_drafter import BLOCK, VOCAB, WIDTH, WINDOW, hashed_draft
from support.vllm_passes import made_up_tap, replay_pass

HIDDEN = WIDTH // 2
LAYERS = (1, 2)
SHAPE = TargetShape(hidden_size=HIDDEN, vocab_size=VOCAB, layers=2)


def proposer_for(endpoint, *, timeout=60.0, num_drafts=BLOCK, device="cpu", group=None, **options):
    planned = {
        name: options.pop(name)
        for name in ("true_rows", "temperature_scale", "shares_prefixes")
        if name in options
    }
    plan = Plan(target=SHAPE, layers=LAYERS, num_drafts=num_drafts, **planned)
    confidences, logits = options.pop("confidences", None), options.pop("logits", None)
    options = Options(endpoint=endpoint, timeout=timeout, **options)
    return Proposer(options, plan, torch.device(device), group, confidences, logits=logits)


def new_request(request_id, last_position, stop_ids=None, temperature=0.0, **fields):
    """vLLM's NewRequestData."""
    ending = {"eos_token_id": None, "stop_token_ids": stop_ids, "max_tokens": last_position}
    sampling = SimpleNamespace(temperature=temperature, top_k=0, seed=None, **ending)
    usual = {"prefill_token_ids": [], "num_computed_tokens": 0, "block_ids": ([1],), "mm_features": []}
    usual |= {"lora_request": None, "prompt_embeds": None}
    return SimpleNamespace(req_id=request_id, prompt_len=1, sampling_params=sampling, **usual | fields)


def name_of(request_id):
    return request_id.rpartition("-")[0]


class Recording:
    """`mode` is sync, async or shadow. Token ids are folded into the fake drafter's vocabulary."""

    def __init__(self, mode="async"):
        lines = (Path(__file__).parents[1] / "vllm" / "recorded" / f"{mode}.jsonl").read_text().splitlines()
        header, *self.events = map(json.loads, lines)
        self.sequences = {name: np.array(tokens) % VOCAB for name, tokens in header["sequences"].items()}
        self.first_position = {}
        for record in self.events:
            for field in {"input_ids", "last_sampled"} & record.keys():
                record[field] = (np.array(record[field]) % VOCAB).tolist()
            for request_id, start in zip(
                record.get("req_ids", ()), record.get("query_start_loc_np", ()), strict=False
            ):
                self.first_position.setdefault(name_of(request_id), record["positions"][start])

    def passes(self, name):
        return [
            record
            for record in self.events
            if name in map(name_of, record.get("req_ids", ())) and not record["dummy_run"]
        ]

    def expected(self, record, row, *, window=WINDOW, layers=LAYERS, depth=BLOCK):
        """The drafts for the request's true window. [] inside a prompt, and None past the end of its text."""
        if not record["num_sampled"][row]:
            return []
        name = name_of(record["req_ids"][row])
        stop = (
            record["positions"][record["query_start_loc_np"][row + 1] - 1 - record["num_rejected"][row]] + 1
        )
        tokens = self.sequences[name]
        if stop >= len(tokens):
            return None
        positions = range(max(self.first_position[name], stop - window), stop)
        taps = np.hstack([made_up_tap(tokens[positions], positions, layer, HIDDEN) for layer in layers])
        return hashed_draft(dict(zip(positions, taps, strict=True)), tokens[stop], stop - 1, depth)[0]


def play(proposer, record, *, count=None, **tensors):
    """Gives the proposer one recorded event, as vLLM did. Returns the ids, if it was a pass."""
    if "finished" in record:
        return proposer.finish(record["finished"])
    target = replay_pass(record, LAYERS, HIDDEN, **tensors)
    return proposer.propose(target, count=count, dummy_run=record["dummy_run"]).tolist()
