"""The report of a reconstruction or a localization: a 3-D view, the match graph and a row for each image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gamma_hloc.utils.types import Pair
from gamma_hloc.visualization.html import make_data_url, write_page


@dataclass(frozen=True, kw_only=True)
class ImageRow:
    name: str
    status: str
    reason: str | None  # of a failure
    values: Mapping[str, float | str | None]  # by column label
    thumbnail: bytes | None  # WebP


def write_report(
    path: Path,
    *,
    title: str,
    summary: Mapping[str, Any],
    rows: Sequence[ImageRow],
    scenes: Sequence[Mapping[str, Any]],
    inlier_counts: Mapping[Pair, int],
    map_names: Sequence[str] | None = None,
    error: str | None = None,
) -> None:
    """Write the page. `scenes` are from `encode_scene`.

    With `map_names`, the rows are queries, and each pair is a query and one of those map images.
    """
    names = [row.name for row in rows]
    row_indices = {name: index for index, name in enumerate(names)}
    column_indices = row_indices if map_names is None else {name: i for i, name in enumerate(map_names, len(names))}
    labels = list(dict.fromkeys(label for row in rows for label in row.values))
    data = {
        "names": [*names, *(map_names or ())],
        "first_graph_column": 0 if map_names is None else len(names),
        "edges": [
            [row_indices[name0], column_indices[name1], count] for (name0, name1), count in inlier_counts.items()
        ],
        "columns": ["name", "status", "reason", *labels],
        "rows": [
            {
                "name": row.name,
                "failed": row.reason is not None,
                "thumbnail": row.thumbnail and make_data_url("webp", row.thumbnail),
                "cells": [row.name, row.status, row.reason, *map(row.values.get, labels)],
            }
            for row in rows
        ],
        "scenes": scenes,
    }
    write_page(
        path, "report.html", title=title, summary=summary, error=error, has_queries=map_names is not None, data=data
    )
