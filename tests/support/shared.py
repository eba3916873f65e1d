import os
from pathlib import Path

import pytest


def shared_folder():
    """The folder of golden files and evaluation prompts, which is not part of the project."""
    folder = Path(os.environ.get("DSPARK_SHARED", Path(__file__).parents[3] / "shared"))
    if not (folder / "golden").is_dir():
        reason = f"no golden files in {folder}; set DSPARK_SHARED to the folder that holds them"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    return folder.resolve()
