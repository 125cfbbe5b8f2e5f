"""Lays tables and paragraphs out as text, and as HTML for a notebook."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def lines(self) -> list[Sequence[str]]:
        """The header and the rows, without the columns that are empty in every row."""
        columns = (each for each in zip(self.header, *self.rows, strict=True) if any(each[1:]))
        return list(zip(*columns, strict=True))


class Printable:
    """A report of tables and paragraphs."""

    def _sections(self) -> Iterable[Table | str]:
        raise NotImplementedError

    def _filled_sections(self) -> list[Table | str]:
        return [each for each in self._sections() if isinstance(each, str) or each.rows]

    def __repr__(self) -> str:
        return "\n\n".join(map(_as_text, self._filled_sections()))

    def _repr_html_(self) -> str:
        return "\n".join(map(_as_html, self._filled_sections()))


def _as_text(section: Table | str) -> str:
    if isinstance(section, str):
        return section
    lines = section.lines()
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _as_html(section: Table | str) -> str:
    if isinstance(section, str):
        return f'<p style="white-space: pre-wrap">{html.escape(section)}</p>'

    def line(tag: str, cells: Sequence[str]) -> str:
        marked = (f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in cells)
        return f"<tr>{''.join(marked)}</tr>"

    header, *rows = section.lines()
    body = "\n".join(line("td", row) for row in rows)
    return f"<table>\n<thead>{line('th', header)}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"
