"""`dspark bench vllm`: a deployment's cost table, for `dspark report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def command(
    url: Annotated[str, typer.Argument(help="An idle `vllm serve`, such as http://127.0.0.1:8000.")],
    out: Annotated[Path, typer.Option(help="The cost table to write.")] = Path("costs.json"),
    model: Annotated[str | None, typer.Option(help="Its name there.", show_default="the first")] = None,
    rows: Annotated[int, typer.Option(min=2, max=4096, help="The most rows in a pass.")] = 384,
    context: Annotated[int, typer.Option(min=1, max=65536, help="Tokens in each prompt.")] = 256,
    steps: Annotated[int, typer.Option(min=2, max=1024, help="Passes to time at each size.")] = 32,
) -> None:
    """Measure what a vLLM deployment's passes cost, from one row to a large batch's."""
    from ....engines.costs import COST_FILE
    from ...bench.deployment import Deployment, as_table, time_passes

    def show(size: int, seconds: float) -> None:
        print(f"{size:5} rows  {1000 * seconds:9.2f} ms", flush=True)

    COST_FILE.check(out)
    seconds = time_passes(Deployment(url, model), rows, context, steps, show)
    as_table(seconds, context).save(out)
    if (most := max(seconds)) < rows:
        print(
            f"It ran at most {most} requests at once, and a request with five drafts takes six rows. "
            "To price larger batches, raise its --max-num-seqs while you measure.",
            file=sys.stderr,
        )
    print(f"Wrote {out}; give it to `dspark report LOG --costs`", file=sys.stderr)
