"""Plain-text tables for the terminal."""

from collections.abc import Mapping
from typing import Any


def format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 10 else f"{value:.1f}"
    return "-" if value is None else str(value)


def get_columns(rows: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows.values() for column in row))


def format_table(title: str, rows: Mapping[str, Mapping[str, Any]]) -> str:
    columns = get_columns(rows)
    lines = [
        [title, *columns],
        *([name, *(format_cell(row.get(column)) for column in columns)] for name, row in rows.items()),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            [line[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(line[1:], widths[1:], strict=True))]
        )
        for line in lines
    )
