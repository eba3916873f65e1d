"""The configs and tensor lists of published drafters, in sparse files."""

import json
import re
import runpy

import pytest

from dspark.drafter import CheckpointError
from dspark.drafter.checkpoint.reading import Checkpoint


def test_each_loads_as_its_publisher_meant_or_is_refused_by_name(shared, tmp_path):
    build = runpy.run_path(str(shared / "published" / "check.py"))["build"]
    cases = sorted(path.parent for path in shared.glob("published/*/expected.json"))
    assert cases
    for case in cases:
        files = {path.stem: json.loads(path.read_text()) for path in case.glob("*.json")}
        folder = build(tmp_path / case.name, files["config"], files.get("tensors", {}))
        target = build(tmp_path / f"{case.name}-target", **files["target"]) if "target" in files else None
        expected = files["expected"]
        if cause := expected.get("refusal_names"):
            with pytest.raises(CheckpointError, match=re.compile(cause, re.IGNORECASE)):
                Checkpoint(folder, target=target, headers_only=True)
            continue
        config = Checkpoint(folder, target=target, headers_only=True).config
        found = list(config.tap_layers), config.block_size - config.first_draft_row
        assert found == (expected["tap_layers"], expected["drafts"]), case.name
