"""An operator's path in the real `vllm serve`: measure its costs, and paste the report's settings."""

import pytest

from dspark.engines import CostTable
from support.commands import run, run_json
from support.fake_drafter import VOCAB, FakeDrafter
from support.sidecar import ThreadSidecar
from support.synthetic_logs import drawn_rounds, run_line, write_log
from support.targets import tiny_target
from support.vllm_server import VllmServer, scrape, total

HIDDEN = 64
ENGINE = {"skip_tokenizer_init": True, "max_model_len": 64, "max_num_seqs": 5}
BRIEFLY = "--context", 8, "--steps", 4


def test_a_measured_table_gives_settings_that_vllm_takes(tmp_path):
    tiny_target(vocab_size=VOCAB, hidden_size=HIDDEN, num_hidden_layers=2).save_pretrained(
        tmp_path / "target"
    )
    target, costs = str(tmp_path / "target"), tmp_path / "costs"
    with ThreadSidecar(FakeDrafter(width=2 * HIDDEN, slots=16)) as sidecar:
        options = {"endpoint": sidecar.endpoint, "timeout": 10}
        shadow = {"method": "dspark_sidecar", "speculator_options": options | {"shadow": str(tmp_path / "s")}}
        with VllmServer(target, speculative_config=shadow, **ENGINE) as server:
            server.wait_ready()
            print(run("bench", "vllm", server.url, "--out", costs, *BRIEFLY).output)
        assert len(CostTable.load(costs).verify_seconds) == ENGINE["max_num_seqs"]

        CostTable([0.01] * 5, batched=True).save(costs)  # as on a card; on a CPU no draft would pay
        log = write_log(tmp_path / "log", [run_line(engine="vllm"), *drawn_rounds()])
        config = run_json("report", log, "--costs", costs)["settings"]["vllm"]
        assert config["num_speculative_tokens_per_batch_size"] == [[1, 1, 3], [2, 2, 1], [3, 3, 0]]
        with VllmServer(
            target, speculative_config=config | {"speculator_options": options}, **ENGINE
        ) as server:
            server.wait_ready()
            with pytest.raises(ValueError, match="is speculating"):
                run("bench", "vllm", server.url, "--out", costs, *BRIEFLY)
            drafted = scrape(server.url)
    rounds, drafts = (
        total(drafted, f"vllm:spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens")
    )
    assert drafts == 3 * rounds
