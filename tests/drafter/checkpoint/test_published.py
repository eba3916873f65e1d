"""The configs and tensor lists of published drafters, in sparse files."""

import json
import re
import runpy

import pytest

from dspark.drafter import CheckpointError
from dspark.drafter.checkpoint.reading import Checkpoint

# Drafters whose maths or weight format is not built, with what their refusal must name.
UNBUILT = {
    "deepseek-dspark-gemma4-12b": "Gemma layers",
    "dflash2-qwen38-27b": "DFlash2",
    "dflash2-qwen38-w4a16": "DFlash2",
    "lfm25-26b-dspark": "interleaved RoPE",
    "muse-glimmer-30b-assistant": "a sliding window for each block row",
    "nemotron35-dspark-nvfp4": "attention sinks",
    "specforge-inkling-dspark": "logits_mup_width_multiplier",
    "zlab-gemma4-31b-dflash": "a sliding window for each block row.*final_logit_softcapping",
    "zlab-gpt-oss-20b-dflash": "attention biases",
    "zlab-qwen35-4b-dflash": "a sliding window for each block row",
}


def test_each_loads_as_its_publisher_meant_or_is_refused_by_name(shared, tmp_path):
    build = runpy.run_path(str(shared / "published" / "check.py"))["build"]
    cases = sorted(path.parent for path in shared.glob("published/*/expected.json"))
    assert UNBUILT.keys() < {case.name for case in cases}
    for case in cases:
        files = {path.stem: json.loads(path.read_text()) for path in case.glob("*.json")}
        folder = build(tmp_path / case.name, files["config"], files.get("tensors", {}))
        target = build(tmp_path / f"{case.name}-target", **files["target"]) if "target" in files else None
        expected = files["expected"]
        if cause := UNBUILT.get(case.name, expected.get("refusal_names")):
            with pytest.raises(CheckpointError, match=re.compile(cause, re.IGNORECASE)):
                Checkpoint(folder, target=target, headers_only=True)
            continue
        config = Checkpoint(folder, target=target, headers_only=True).config
        found = list(config.tap_layers), config.block_size - config.first_draft_row
        assert found == (expected["tap_layers"], expected["drafts"]), case.name
