"""Who gets cached rows. The recorded request `repeat` hit the first block of `primes`."""

from itertools import accumulate
from types import SimpleNamespace

import pytest

from dspark.engines.vllm.scopes import Scopes, with_shared_hit
from dspark.engines.vllm.setup import Options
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


def prefill(*chunks):
    """A pass over (request id, prompt, start, stop) chunks. A prompt that ends there samples token 9."""
    sizes = [stop - start for *_, start, stop in chunks]
    return {
        "req_ids": [name for name, *_ in chunks],
        "query_start_loc_np": [0, *accumulate(sizes)],
        "num_scheduled_tokens": sizes,
        "num_draft_tokens_per_req": None,
        "prefill_len_np": [len(prompt) for _, prompt, *_ in chunks],
        "num_computed_prefill_tokens_np": [start for *_, start, _ in chunks],
        "idx_mapping": list(range(len(chunks))),
        "seq_lens": [stop for *_, stop in chunks],
        "input_ids": [token for _, prompt, start, stop in chunks for token in prompt[start:stop]],
        "positions": [at for *_, start, stop in chunks for at in range(start, stop)],
        "num_sampled": [int(stop == len(prompt)) for _, prompt, _, stop in chunks],
        "num_rejected": [0] * len(chunks),
        "last_sampled": [[9]] * len(chunks),
        "dummy_run": False,
    }


def test_a_hit_on_a_chunk_of_the_same_pass_is_whole():
    long, short = list(range(100)), [*range(32), 5]
    with ThreadSidecar(FakeDrafter(window=WINDOW)) as sidecar:
        proposer = proposer_for(sidecar.endpoint, shares_prefixes=True)
        proposer.add(new_request("long", 1000, prefill_token_ids=long))
        proposer.add(new_request("short", 1000, prefill_token_ids=short, num_computed_tokens=32))
        play(proposer, prefill(("short", short, 32, 33), ("long", long, 0, 48)))
        rounds = proposer.asker.tally.rounds
        proposer.close()
    assert rounds == {"ok": 1}


@pytest.mark.parametrize("is_late", [False, True])
def test_a_shadow_keeps_the_rows_of_a_request_that_ends_at_its_first_token(tmp_path, monkeypatch, is_late):
    """If `is_late`, an earlier download is still under way when vLLM adds that token to the prompt's list."""
    prompt, path = list(range(32)), tmp_path / "log"
    if is_late:
        event = SimpleNamespace(query=lambda: False, synchronize=lambda: None)
        monkeypatch.setattr("dspark.engines.vllm.rows._mark_stream", lambda _: event)
    with ThreadSidecar(FakeDrafter(window=WINDOW)) as sidecar:
        proposer, live = proposer_for(sidecar.endpoint, shares_prefixes=True, shadow=str(path)), prompt.copy()
        proposer.add(new_request("other", 1000, prefill_token_ids=[7], block_ids=([2],)))
        play(proposer, prefill(("other", [7], 0, 1)))
        proposer.add(new_request("first", 1, prefill_token_ids=live))
        play(proposer, prefill(("first", prompt, 0, 32)))
        live.append(9)
        proposer.finish(["other", "first"])
        wait_until(lambda: not proposer.asker.shadow._ended)
        proposer.add(new_request("later", 1000, prefill_token_ids=[*prompt, 5], num_computed_tokens=32))
        play(proposer, prefill(("later", [*prompt, 5], 32, 33)))
        client = proposer.asker.shadow._client
        proposer.close()
    assert client.restored_rows == WINDOW - 1


@pytest.mark.parametrize("method", ["add", "finish"])
def test_a_fault_as_a_request_comes_or_goes_stays_out_of_vllm(method, monkeypatch, caplog):
    with ThreadSidecar(FakeDrafter()) as sidecar:
        proposer = proposer_for(sidecar.endpoint)
        monkeypatch.setattr(proposer.asker, method, lambda _: 1 / 0)
        proposer.add(new_request("a", 1000))
        proposer.finish(["a"])
        proposer.close()
    assert "ZeroDivisionError" in caplog.text


def test_a_block_id_that_may_have_been_another_salts_gives_no_scope():
    scopes = Scopes()
    owner = scopes.of(new_request("owner", 9, block_ids=([7],)))
    for hit, is_shared in ((32, True), (31, False)):
        request = new_request("other", 9, block_ids=([7],), num_computed_tokens=hit)
        assert (scopes.of(with_shared_hit(request, 32)) == owner) == is_shared
        assert request.num_computed_tokens == hit
    assert [Options().shares_prefixes(has_connector) for has_connector in (False, True)] == [True, False]
    assert Options(prefix_cache=True).shares_prefixes(has_connector=True)
