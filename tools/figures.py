"""Saves a benchmark's plot. The command's name goes in its metadata, which is how a rerun knows its own."""

from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol.writing import Output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_path(path: Path, command: str) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot must end in {', '.join(_SUFFIXES)}, not {path.name!r}")
    if not path.expanduser().parent.is_dir():
        raise ValueError(f"--plot: there is no folder {path.parent}")
    _plot_of(command).check(path)


def save_figure(figure: "Figure", path: Path, command: str) -> None:
    image = BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=110, metadata={"Creator": _mark(command)})
    _plot_of(command).write(path, image.getvalue())


def _mark(command: str) -> str:
    return f"Plotted by dspark {command}"


def _plot_of(command: str) -> Output:
    return Output(f"a plot from `dspark {command}`", lambda data: _mark(command).encode() in data)
