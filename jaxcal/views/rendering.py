"""Reports as plain text and as HTML."""

from __future__ import annotations

import html
import textwrap
import unicodedata

from jaxcal.views.tables import Report, Table

_WIDTH = 88
_HEAD, _TAIL = 15, 5


def as_text(report: Report) -> str:
    blocks = [[printable(report.title), *(_wrapped(alert) for alert in report.alerts)]]
    blocks += [_aligned(*_cells(table)) for table in report.tables]
    width = max((len(name) for name, _ in report.facts), default=0)
    blocks.append([_wrapped(text, f"{name:<{width}}  ") for name, text in report.facts])
    blocks.append([_wrapped(note) for note in report.notes])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def as_html(report: Report) -> str:
    parts = [f"<p><b>{_escaped(report.title)}</b></p>"]
    parts += [f'<p style="color:#d1491f"><b>{_escaped(alert)}</b></p>' for alert in report.alerts]
    for table in report.tables:
        (headings, *rows), left = _cells(table)
        body = "".join(_html_row(row, left, "td") for row in rows)
        head = _html_row(headings, left, "th")
        parts.append(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
    if report.facts:
        body = "".join(_html_row(list(fact), [True, True], "td") for fact in report.facts)
        parts.append(f"<table>{body}</table>")
    parts += [f"<p>{_escaped(note)}</p>" for note in report.notes]
    # These classes stop a notebook's MathJax from reading "$" in a name.
    return f'<div class="jaxcal tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def printable(text: object) -> str:
    """Users' text, with line breaks and other control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def _cells(table: Table) -> tuple[list[list[str]], list[bool]]:
    """The headings and the rows to show, and which columns are aligned to the left."""
    count = len(table.labels)
    shown = list(range(count))
    if count > table.most_rows:
        shown = shown[:_HEAD] + shown[-_TAIL:]
    columns = [[table.subject, *(table.labels[row] for row in shown)]]
    left = [True]
    for column in table.columns:
        cells = [column.cell(row) for row in shown]
        if any(cells):
            columns.append([column.heading or column.name, *cells])
            left.append(column.is_text)
    rows = [[printable(cell) for cell in row] for row in zip(*columns, strict=True)]
    if count > len(shown):
        rows.insert(1 + _HEAD, [f"... {count - len(shown):,} more", *[""] * (len(left) - 1)])
    return rows, left


def _aligned(rows: list[list[str]], left: list[bool]) -> list[str]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, width: int, to_left: bool) -> str:
        space = " " * (width - _width(cell))
        return cell + space if to_left else space + cell

    return ["  ".join(map(padded, row, widths, left)).rstrip() for row in rows]


def _width(text: str) -> int:
    """The number of a terminal's cells that `text` fills."""
    visible = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in visible)


def _wrapped(text: str, lead: str = "") -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _html_row(cells: list[str], left: list[bool], tag: str) -> str:
    parts = (
        f'<{tag} style="text-align:{"left" if to_left else "right"}">{_escaped(cell)}</{tag}>'
        for cell, to_left in zip(cells, left, strict=True)
    )
    return f"<tr>{''.join(parts)}</tr>"


def _escaped(text: str) -> str:
    return html.escape(printable(text))
