"""`dspark bench lookup`: that lookup's cost a round doesn't grow with the context."""

from typing import Any

from rich.table import Table

from ...console import PlainConsole
from ...options import AsJson, print_result


def command(as_json: AsJson = False) -> None:
    """Time lookup's rounds at contexts of 1,000 to 100,000 tokens, and weigh its index."""
    from ...bench.lookup import measure

    print_result(measure(), as_json, _print_report)


def _print_report(report: dict[str, Any]) -> None:
    table = Table(
        "Text", "Context", "Round, us", "Against the shortest", "Prompt, us a token", "Bytes a token"
    )
    for row in report["cases"]:
        keys = "round_microseconds", "round_ratio", "prompt_microseconds_per_token", "bytes_per_token"
        table.add_row(row["text"], f"{row['context']:,}", *(f"{row[key]:.2f}" for key in keys))
    table.caption = "CPU time. A round is one choice, and three more tokens in the index."
    PlainConsole().print(table)
