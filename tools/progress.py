"""Progress of long jobs, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import Progress

from .console import PlainConsole

_LOG_INTERVAL = 60  # seconds


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Gives `advance(amount, note="")`. A log file gets a line a minute instead of a bar."""
    console = PlainConsole(stderr=True)
    logged = time.monotonic()
    with Progress(console=console) as bar:
        task = bar.add_task(title, total=total)

        def advance(amount: int, note: str = "") -> None:
            nonlocal logged
            bar.update(task, advance=amount, description=f"{title} {note}".strip())
            if not console.is_terminal and time.monotonic() - logged > _LOG_INTERVAL:
                logged = time.monotonic()
                [state] = bar.tasks
                left = f", {timedelta(seconds=state.time_remaining)} left" if state.time_remaining else ""
                console.print(f"{state.description}: {state.percentage:.0f}%{left}")

        yield advance
