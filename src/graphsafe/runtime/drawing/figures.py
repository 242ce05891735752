"""The two pictures of a segment: an overview in time, and the streams beside its list of operations."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from itertools import pairwise

from graphsafe.runtime.drawing.outline import Segment

ROW_HEIGHT, _MOST_STREAM_WIDTH, _RAILS_WIDTH = 22, 22, 320
_WIDTH, _LEAST_UNIT, _MOST_UNIT, _BAR, _BAND_GAP = 1120, 7, 28, 9, 10


def overview(segment: Segment, critical: Sequence[int], anchor: str) -> str:
    """Time runs to the right and wraps like text, with a line for each stream. Each bar links to its row."""
    starts, on_path = segment.starts(), set(critical)
    length = starts[critical[-1]] + segment.rows[critical[-1]].launches
    unit = min(max(_WIDTH // length, _LEAST_UNIT), _MOST_UNIT)
    across, band_height = _WIDTH // unit, segment.plan.streams * _BAR + _BAND_GAP
    bands = -(-length // across)
    shapes = [
        f'<rect class="band" y="{band * band_height}" width="{min(across, length - band * across) * unit}" '
        f'height="{band_height - _BAND_GAP}"/>'
        for band in range(bands)
    ]
    for index, (row, start) in enumerate(zip(segment.rows, starts, strict=True)):
        outline, time = "", start
        while time < start + row.launches:
            band, column = divmod(time, across)
            units, y = min(start + row.launches - time, across - column), band * band_height
            y += segment.plan.stream[index] * _BAR
            outline += f"M{column * unit} {y}h{units * unit - 1}v{_BAR - 1}h{1 - units * unit}z"
            time += units
        shapes.append(
            f'<a href="#{anchor}-{index}"><path class="{_kind(segment, index, on_path)}" d="{outline}">'
            f"<title>{index + 1}: {escape(row.name)}</title></path></a>"
        )
    box = f"0 0 {_WIDTH} {bands * band_height - _BAND_GAP}"
    return f'<svg class="overview" viewBox="{box}" aria-label="Streams over time">{"".join(shapes)}</svg>'


def rails(segment: Segment, critical: Sequence[int]) -> str:
    """A dot for each row in its stream's column, and a line for each wait."""
    plan, on_path, along_path = segment.plan, set(critical), set(pairwise(critical))
    width = min(_MOST_STREAM_WIDTH, _RAILS_WIDTH // plan.streams)
    points = [
        (stream * width + width // 2, row * ROW_HEIGHT + ROW_HEIGHT // 2)
        for row, stream in enumerate(plan.stream)
    ]
    lines: dict[bool, list[str]] = {False: [], True: []}
    for index, after in enumerate(plan.after):
        for earlier in after:
            lines[(earlier, index) in along_path].append(_line(points[earlier], points[index], width))
    dots = (
        f'<circle class="{_kind(segment, index, on_path)}" cx="{x}" cy="{y}" r="{min(4, width // 2)}"/>'
        for index, (x, y) in enumerate(points)
    )
    return (
        f'<svg class="rails" width="{plan.streams * width}" height="{len(points) * ROW_HEIGHT}" '
        f'aria-hidden="true"><path class="wait" d="{"".join(lines[False])}"/>'
        f'<path class="wait on-path" d="{"".join(lines[True])}"/>{"".join(dots)}</svg>'
    )


def _kind(segment: Segment, index: int, on_path: set[int]) -> str:
    return "barrier" if segment.rows[index].barrier else "critical" if index in on_path else "beside"


def _line(source: tuple[int, int], target: tuple[int, int], width: int) -> str:
    """Between two streams it runs in the gap beside the target's, so that it crosses no dot."""
    (x, y), (to_x, to_y), half = source, target, ROW_HEIGHT // 2
    if x == to_x:
        return f"M{x} {y}V{to_y}"
    gap = to_x + (width if x > to_x else -width) // 2
    return f"M{x} {y}L{gap} {y + half}V{to_y - half}L{to_x} {to_y}"
