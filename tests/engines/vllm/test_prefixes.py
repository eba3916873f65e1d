"""Who gets cached rows. The recorded request `repeat` hit the first block of `primes`."""

from types import SimpleNamespace

import pytest

from support.fake_drafter import FakeDrafter
from support.logs import read_log
from support.sidecar import ThreadSidecar, wait_until
from support.vllm_replay import Recording, name_of, new_request, play, proposer_for

WINDOW = 24  # from the prompt's end, it reaches into the hit


def image(identifier):
    return [SimpleNamespace(identifier=identifier, mm_position=SimpleNamespace(offset=3))]


@pytest.mark.parametrize(
    ("second", "is_shared"),
    [
        ({}, True),
        ({"block_ids": ([0, 4], [7, 3])}, True),  # the sliding layers' first block has gone
        ({"block_ids": ([5], [8])}, False),  # as under another salt
        ({"num_computed_tokens": 0}, False),  # the blocks' ids are in use again
        ({"lora_request": SimpleNamespace(lora_int_id=1, lora_name="a")}, False),
        ({"mm_features": image("another")}, False),
        ({"prompt_embeds": object()}, False),
    ],
)
def test_only_a_request_that_shares_vllms_blocks_gets_their_rows(second, is_shared):
    recording = Recording()
    hit = recording.passes("repeat")[0]["positions"][0]
    first = {"block_ids": ([6], [7]), "mm_features": image("one")}
    fields = {"primes": first, "repeat": first | {"num_computed_tokens": hit} | second}
    with ThreadSidecar(FakeDrafter(window=WINDOW)) as sidecar:
        proposer = proposer_for(sidecar.endpoint, shares_prefixes=True)
        for name, given in fields.items():
            passes = recording.passes(name)
            row = list(map(name_of, passes[0]["req_ids"])).index(name)
            prompt = recording.sequences[name][: passes[0]["prefill_len_np"][row]].tolist()
            proposer.add(new_request(passes[0]["req_ids"][row], 1000, prefill_token_ids=prompt, **given))
            for record in passes if name == "primes" else passes[:1]:
                proposed = play(proposer, record)
            proposer.finish([passes[0]["req_ids"][row]])
        restored = proposer.asker.connection.client.restored_rows
        proposer.close()
    assert len(prompt) - WINDOW < hit
    uncached = Recording()
    uncached.first_position["repeat"] = 0
    assert (proposed == [uncached.expected(record, 0, window=WINDOW)]) == bool(restored) == is_shared


def test_a_shadow_scores_a_hit_from_its_whole_window(tmp_path):
    recording, path = Recording(), tmp_path / "log"
    recording.first_position["repeat"] = 0
    with ThreadSidecar(FakeDrafter(window=WINDOW)) as sidecar:
        proposer = proposer_for(sidecar.endpoint, shares_prefixes=True, shadow=str(path), log_token_ids=True)
        for ends, name in enumerate(("primes", "repeat"), 1):
            passes = recording.passes(name)
            row = list(map(name_of, passes[0]["req_ids"])).index(name)
            prompt = recording.sequences[name][: passes[0]["prefill_len_np"][row]].tolist()
            hit = passes[0]["positions"][passes[0]["query_start_loc_np"][row]]
            proposer.add(
                new_request(
                    passes[0]["req_ids"][row], 1000, prefill_token_ids=prompt, num_computed_tokens=hit
                )
            )
            for record in passes[:3]:
                play(proposer, record)
            proposer.finish([passes[0]["req_ids"][row]])
            wait_until(lambda ends=ends: path.exists() and path.read_text().count('"end"') == ends)
        proposer.close()
    first = next(line for line in read_log(path, "round") if name_of(line["request"]) == "repeat")
    assert (first["status"], first["drafts"]) == ("ok", recording.expected(passes[0], 0, window=WINDOW))
