"""Writes outlines as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from graphsafe.errors import InputError, brief, counted
from graphsafe.runtime.drawing import figures
from graphsafe.runtime.drawing.outline import GraphOutline, Outline, Row, Segment
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location

_MAX_SOURCE = 200  # Characters.
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>:root {{ --row: {row}px }}\n{style}</style><main>
<p class="legend"><i class="critical"></i>critical path, counted in launches
<i class="beside"></i>runs beside it <i class="barrier"></i>barrier</p>"""


def write(outlines: Sequence[Outline], path: str | os.PathLike[str]) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"draw needs the path of a file, not {brief(path)}")
    title = escape(f"graphsafe: {', '.join(it.name for it in outlines)}")
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    parts = [_HEAD.format(title=title, row=figures.ROW_HEIGHT, style=style)]
    for number, outline in enumerate(outlines):
        parts += _function(outline, f"f{number}")
    parts.append("</main></html>\n" if outlines else "<p>No graphed function was called.</p></main></html>\n")
    try:
        Path(path).write_text("\n".join(parts), encoding="utf-8", errors="replace")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


def _function(outline: Outline, anchor: str) -> Iterator[str]:
    stats, shown = outline.stats, len(outline.graphs)
    yield f"<h1>{escape(outline.name)}</h1>"
    held = counted(stats.graphs, "graph") + (
        f", of which the latest {shown} are shown" * (stats.graphs > shown)
    )
    calls = f"{counted(stats.calls, 'call')}: {stats.replays:,} replayed, {stats.eager_calls:,} eager"
    yield f"<p>{calls}. {held}.</p>"
    if not (stats.graphs or stats.fallbacks):
        yield '<p class="quiet">A function is captured at its second call with the same shapes.</p>'
    yield from map(_fallback, stats.fallbacks)
    for number, graph in enumerate(outline.graphs):
        yield "<details>" if number else "<details open>"
        yield f"<summary>Graph for <code>({escape(graph.arguments)})</code></summary>"
        yield from _graph(graph, f"{anchor}g{number}")
        yield "</details>"


def _fallback(fallback: Fallback) -> str:
    where = Location(fallback.file, fallback.line)
    return (
        f'<div class="fallback"><b>Fell back: {escape(fallback.reason)}</b> [{escape(fallback.hazard)}]<br>'
        f'<span class="quiet">{escape(fallback.file)}:{fallback.line}</span> '
        f"<code>{_source(where)}</code><br>Remedy: {escape(fallback.remedy)}</div>"
    )


def _graph(graph: GraphOutline, anchor: str) -> Iterator[str]:
    number = 0
    for part in graph.parts:
        if isinstance(part, Segment):
            number += 1
            yield from _segment(part, number, f"{anchor}s{number}")
        else:
            yield f'<div class="row host"><span></span>{_cells(part)}</div>'


def _segment(segment: Segment, number: int, anchor: str) -> Iterator[str]:
    rows, critical, streams = segment.rows, segment.critical_path(), segment.plan.streams
    on_path, launches = set(critical), sum(row.launches for row in rows)
    yield f"<h2>Segment {number}: {counted(len(rows), 'operation')} on {counted(streams, 'stream')}</h2>"
    length = f"The critical path has {sum(rows[it].launches for it in critical):,} of {launches:,} launches. "
    verdict = escape(segment.verdict[0].upper() + segment.verdict[1:])
    yield f'<p class="quiet">{length * (streams > 1)}{verdict}.</p>'
    if streams > 1:
        yield figures.overview(segment, critical, anchor)
    yield f'<div class="listing">{figures.rails(segment, critical)}<div class="rows">'
    for index, row in enumerate(rows):
        kind = "row on-path" if index in on_path else "row"
        yield f'<div class="{kind}" id="{anchor}-{index}"><span>{index + 1}</span>{_cells(row)}</div>'
    yield "</div></div>"


def _cells(row: Row) -> str:
    file, line = row.location or ("", 0)
    where = f'title="{escape(file)}">{escape(os.path.basename(file))}:{line}' if row.location else ">"
    note = f'<em title="{escape(row.barrier)}">{escape(row.barrier)}</em> ' if row.barrier else ""
    return (
        f'<b title="{escape(row.name)}">{escape(row.name)}</b><span>{escape(row.result)}</span>'
        f"<span {where}</span><code>{note}{_source(row.location)}</code>"
    )


def _source(location: Location | None) -> str:
    return escape(linecache.getline(*location).strip()[:_MAX_SOURCE]) if location else ""
