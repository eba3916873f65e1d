"""What `dspark report` and `dspark calibrate` both take."""

from pathlib import Path
from typing import Annotated

import typer

Logs = Annotated[
    list[Path], typer.Argument(help="Shadow or live logs, plain or gzipped; - is standard input.")
]
OnlyDrafter = Annotated[
    str | None,
    typer.Option(metavar="IDENTITY", help="Keep only this identity or fingerprint; a prefix will do."),
]
