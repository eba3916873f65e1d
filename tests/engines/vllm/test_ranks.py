import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dspark.engines.vllm.proposer import PADDING
from support.fake_drafter import BLOCK, FakeDrafter
from support.sidecar import PATIENCE, ThreadSidecar
from support.vllm_replay import Recording


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_one_rank_asks_and_both_get_its_drafts_and_its_failures(tmp_path):
    recording, drafter, asked = Recording(), FakeDrafter(), []
    passes = recording.passes("outage")
    drafter.before_draft = asked.append
    drafter.nan_anchor = passes[2]["last_sampled"][passes[2]["idx_mapping"][0]][0]
    search = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(search)}
    with ThreadSidecar(drafter) as sidecar:
        command = [sys.executable, "-P", "-m", "support.vllm_rank", sidecar.endpoint, tmp_path / "store"]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=5 * PATIENCE
        )
    lines = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert len(lines) == 2, result.stderr
    first, second = sorted(lines, key=lambda line: line["rank"])

    assert first["proposed"] == second["proposed"]
    assert [ids != [PADDING] * BLOCK for [ids] in second["proposed"]] == [
        False,
        True,
        False,
        True,
        False,
        True,
    ]
    assert second["proposed"][3] == [recording.expected(passes[3], 0)]
    assert first["rounds"] == {"ok": 2, "non_finite": 1, "failed": 1, "partial": 1}
    assert second["rounds"] is None
    assert len(asked) == 4
