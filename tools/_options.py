"""Command-line options that several commands share."""

from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="cuda if there is one, else cpu")
]
Dtype = Annotated[
    str | None, typer.Option(help="float32 or bfloat16.", show_default="bfloat16 on CUDA, float32 on a CPU")
]
