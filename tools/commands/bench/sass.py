"""`dspark bench sass`: the instructions that decoding an EXL3 weight takes, counted without a card."""

import json
from importlib.util import find_spec

from ...options import AsJson


def command(as_json: AsJson = False) -> None:
    """Count sm_86 instructions per decoded weight in our inner loop and in exllamav3's. No GPU needed."""
    from rich.console import Console
    from rich.table import Table

    if find_spec("triton") is None:
        raise ValueError("this needs Triton, which comes with CUDA builds of torch; or `pip install triton`")
    from ...bench.sass.kernels import compare

    results = compare()
    if as_json:
        print(json.dumps(results))
        return
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items() if version)
    caption = f"mul1 codebook, up to 8 rows, sm_86; {versions}. Counts of instructions, not times"
    table = Table("bits", "from", "kernel", "instructions", "weights", "per weight", caption=caption)
    for loop in results["loops"]:
        cells = (loop[field] for field in ("bits", "source", "kernel", "instructions", "weights"))
        table.add_row(*map(str, cells), f"{loop['per_weight']:.2f}")
    Console().print(table)
    if results["exllamav3_missing"]:
        print(f"exllamav3 is left out: {results['exllamav3_missing']}")
