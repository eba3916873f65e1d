"""The report as one HTML page, with no script and nothing to fetch."""

import re
from html import escape

from ....protocol.text import printable
from ....protocol.writing import Output
from ..tables import (
    Report,
    Section,
    describe_lengths,
    describe_settings,
    describe_skipped,
    describe_source,
    sections,
)
from .plots import plot
from .style import STYLE

_TITLE = "<title>DSpark acceptance report</title>"
PAGE = Output(
    "a page from `dspark report`",
    lambda data: data.startswith(b"<!doctype") and _TITLE.encode() in data[:1024],
)
_HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
{_TITLE}
<style>{STYLE}</style>
"""
_INTERVAL = re.compile(r"(?<= )\[[\d.]+, [\d.]+\]$")


class _Html(str):
    """Markup of our own. `_tag` escapes every other string."""


def render_page(report: Report) -> str:
    warnings = [_prose("li", printable(warning["message"])) for warning in report["warnings"]]
    warnings += [_tag("li", line) for line in describe_skipped(report["skipped"])]
    return _HEAD + _tag(
        "body",
        _tag("header", _tag("h1", "DSpark acceptance report"), _facts(describe_source(report))),
        _tag(
            "main",
            _verdict(report),
            _tag("section", _tag("h2", "Warnings"), _tag("ul", *warnings), kind="warnings")
            if warnings
            else "",
            *(_section(section, report) for section in sections(report)),
            _settings(report),
        ),
        _tag("footer", "Brackets, bands and whiskers are 95% intervals."),
    )


def _verdict(report: Report) -> _Html:
    advice, latency = report["recommendation"], report["latency_seconds"]
    figures = []
    if speedup := advice["speedup"]:
        interval = (
            " [{:.2f}, {:.2f}]".format(*advice["speedup_interval"]) if advice["speedup_interval"] else ""
        )
        figures += [("Projected speed-up", f"{speedup:.2f}x{interval}")]
        figures += [("Best verify length", str(advice["verify_length"]))]
    figures += describe_lengths(report)
    if report["by_position"]:
        figures.append(("First draft accepted", f"{report['by_position'][0]['acceptance']:.0%}"))
    if latency:
        figures.append(("Median draft call", f"{1000 * latency['p50']:g} ms"))
    content = _tag("h2", advice["headline"]), _prose("p", advice["reason"]), _facts(figures)
    return _tag("section", *content, kind=f"verdict {advice['verdict']}")


def _settings(report: Report) -> str:
    blocks = [
        part
        for command, options in describe_settings(report)
        for part in (_prose("p", f"For `{command}`:"), _tag("pre", options))
    ]
    return _tag("section", _tag("h2", "Settings to paste"), *blocks, key="settings") if blocks else ""


def _facts(pairs: list[tuple[str, str]]) -> _Html:
    return _tag("dl", *(_tag("div", _tag("dt", name), _figure("dd", value)) for name, value in pairs))


def _section(section: Section, report: Report) -> _Html:
    head = _tag("thead", _tag("tr", *(_tag("th", heading) for heading in section.headings)))
    rows = (
        _tag("tr", *(_figure("td", cell) for cell in row), kind="chosen" * (index == section.chosen_row))
        for index, row in enumerate(section.rows)
    )
    body = _tag("div", _tag("table", head, _tag("tbody", *rows)), kind="table")
    if svg := plot(section.key, report):
        labelled = svg.replace("<svg", f'<svg role="img" aria-label="{escape(section.title)}"', 1)
        body = _tag("div", _tag("figure", _Html(labelled)), body, kind="pair")
    return _tag(
        "section", _tag("h2", section.title), _tag("p", section.note, kind="note"), body, key=section.key
    )


def _prose(name: str, text: str) -> _Html:
    parts = enumerate(text.split("`"))
    return _tag(name, *(_tag("code", part) if index % 2 else part for index, part in parts))


def _figure(name: str, text: str) -> _Html:
    if interval := _INTERVAL.search(text):
        return _tag(name, text[: interval.start()], _tag("small", interval[0]))
    return _tag(name, text)


def _tag(name: str, *children: str, kind: str = "", key: str = "") -> _Html:
    attributes = "".join(
        f' {each}="{escape(value)}"' for each, value in (("class", kind), ("id", key)) if value
    )
    content = "".join(child if isinstance(child, _Html) else escape(child) for child in children)
    return _Html(f"<{name}{attributes}>{content}</{name}>")
