"""The report for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from ...protocol.text import printable
from ..console import PlainConsole
from .tables import (
    Report,
    Section,
    describe_lengths,
    describe_settings,
    describe_skipped,
    describe_source,
    sections,
)

_COLOURS = {"enable": "green", "dont": "red", "fix": "red"}
_WIDEST_TEXT = 100


def print_report(report: Report) -> None:
    console = PlainConsole()
    width = min(console.width, _WIDEST_TEXT)
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold")
    facts.add_column(overflow="fold")
    for row in (*describe_source(report), *describe_lengths(report)):
        facts.add_row(*row)
    console.print(facts)
    console.print("Brackets hold 95% intervals.", style="dim")
    for section in sections(report):
        print_section(console, section)
    console.print()
    for line in describe_skipped(report["skipped"]):
        console.print(line, width=width)
    for warning in report["warnings"]:
        console.print(f"WARNING: {printable(warning['message'])}", style="yellow", width=width)
    if report["skipped"] or report["warnings"]:
        console.print()
    advice = report["recommendation"]
    console.print(f"{advice['headline']}.", style=f"bold {_COLOURS.get(advice['verdict'], 'yellow')}")
    console.print(advice["reason"], width=width)
    for command, options in describe_settings(report):
        console.print(f"\nFor `{command}`:", style="bold")
        console.print(options, soft_wrap=True)  # unbroken, so that it can be pasted


def print_section(console: Console, section: Section) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(section.headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for index, row in enumerate(section.rows):
        table.add_row(*row, style="bold" if index == section.chosen_row else None)
    console.print(f"\n{section.title}", style="bold")
    console.print(section.note, style="dim", width=min(console.width, _WIDEST_TEXT))
    console.print(table)
