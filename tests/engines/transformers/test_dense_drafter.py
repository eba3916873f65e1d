"""The engine with a real dense drafter: its anchor row is unused, and requests outgrow its window."""

import json
from dataclasses import replace

from dspark.client import Client
from dspark.drafter import Drafter
from dspark.drafter.checks.synthetic import DENSE_TINY
from dspark.engines import AcceptanceLog, Shadow
from dspark.engines.transformers import Engine
from support.checkpoints import tiny_tensors, write_checkpoint
from support.sidecar import PATIENCE, ThreadSidecar
from support.targets import greedy_reference, tiny_target

PROMPT = list(range(3, 13))


def test_live_and_shadow_runs_keep_the_text_and_count_its_drafts(tmp_path):
    model = tiny_target()
    sizes = {"hidden_size": model.config.hidden_size, "vocab_size": model.config.vocab_size}
    config = replace(DENSE_TINY, first_draft_row=1, target_layers=None, **sizes)
    drafter = Drafter.load(write_checkpoint(tmp_path / "dense", tiny_tensors(config), config), window=16)
    with ThreadSidecar(drafter) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        client.wait_ready(PATIENCE)
        engine = Engine(model, client=client)
        [live] = engine.generate([PROMPT], max_new_tokens=14)
        assert len(engine.measure_costs(context=16, repeats=1).verify_seconds) == 5
        with AcceptanceLog(tmp_path / "log.jsonl") as log, Shadow(client, log, wait=True) as shadow:
            [shadowed] = Engine(model, shadow=shadow).generate([PROMPT], max_new_tokens=14)

    assert live.token_ids == shadowed.token_ids == greedy_reference(model, PROMPT, 14)
    assert (len(live.offered_by_position), live.rounds_without_drafts) == (4, {})
    assert 0 < live.partial_rounds < live.rounds
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [line["block"] for line in lines if line["type"] == "run"][-1] == 4
    statuses = {line["position"]: line["status"] for line in lines if line["type"] == "round"}
    assert (statuses[16], statuses[17]) == ("ok", "partial")
