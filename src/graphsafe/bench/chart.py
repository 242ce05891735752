"""Draws latencies as SVG: a panel for each model, with its floor and its peers."""

import textwrap
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from graphsafe.bench.recorded import peers_of
from graphsafe.bench.results import Result
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.workloads import WORKLOADS
from graphsafe.errors import InputError

_WIDTH, _MARGIN, _COLUMNS, _LINE = 840, 20, 2, 19
_PANEL = (_WIDTH - 2 * _MARGIN) // _COLUMNS
_LABEL, _LONGEST_BAR = 122, 215
_NAME_CHARACTERS, _NOTE_CHARACTERS = 44, 124
# It has its own background, so it stays readable where the page's theme is not the system's.
_STYLE = """
text { font: 12px Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 16px; font-weight: bold } .strong { font-weight: bold } .note { fill: #59636e }
.page { fill: #ffffff } .ours { fill: #2f81f7 } .floor { fill: #9198a1 }
.recorded { fill: url(#hatch); stroke: #c77d1a }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .note { fill: #9198a1 } .page { fill: #0d1117 } }
"""
_HATCH = (
    '<pattern id="hatch" width="5" height="5" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">'
    '<rect width="1.5" height="5" fill="#c77d1a"/></pattern>'
)


class _Bar(NamedTuple):
    label: str
    value: float
    kind: str


def draw(results: Iterable[Result]) -> str:
    latencies = _latencies(results)
    first, workload, methods = latencies[0], WORKLOADS["latency"], dict[str, int]()
    title = "Milliseconds a token for one request: shorter is faster"
    conditions = f"{first.device}, {first.dtype}, torch {first.torch}"
    conditions += "" if first.graphs == "full" else f", graphs {first.graphs}"
    sizes = f"{workload.prompt_tokens} tokens in, {workload.new_tokens} out"
    parts = [_text(_MARGIN, 30, title, "title")]
    parts.append(_text(_MARGIN, 50, f"{conditions}. {sizes}. Each model has its own scale.", "note"))
    y = 80
    for start in range(0, len(latencies), _COLUMNS):
        panels = [(it.model, _bars(it, methods)) for it in latencies[start : start + _COLUMNS]]
        for column, (model, bars) in enumerate(panels):
            parts += _panel(_MARGIN + column * _PANEL, y, model, bars)
        y += _LINE * (2 + max(len(bars) for _, bars in panels))
    for line in _footnotes(latencies, methods):
        parts.append(_text(_MARGIN, y, line, "note"))
        y += 16
    size = f'width="{_WIDTH}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {y}" role="img">'
    head += f"<title>{title}</title><style>{_STYLE}</style><defs>{_HATCH}</defs>"
    return "\n".join([head, f'<rect class="page" {size} rx="6"/>', *parts, "</svg>\n"])


def _latencies(results: Iterable[Result]) -> list[Result]:
    """The last of each model."""
    found = [*{it.model: it for it in results if it.figure == it.workload == "latency"}.values()]
    if not found:
        raise InputError("there is no result of the workload latency to draw")
    if len(kinds := {f"{it.device}, {it.dtype}, graphs {it.graphs}" for it in found}) > 1:
        raise InputError(f"a chart shows one kind of run, and these are {' and '.join(sorted(kinds))}")
    if wrong := [it.model for it in found if min(it.value, it.against.get("floor", 0)) <= 0]:
        raise InputError(f"the latency of {wrong[0]} and its floor must be above 0")
    return found


def _bars(result: Result, methods: dict[str, int]) -> list[_Bar]:
    """It numbers the `methods` that it meets, for the footnotes."""
    bars = [_Bar("floor", result.against["floor"], "floor"), _Bar("graphsafe", result.value, "ours")]
    for peer in peers_of(result.model, result.device, result.dtype):
        mark = methods.setdefault(peer.method, len(methods) + 1)
        bars.append(_Bar(f"{peer.name} [{mark}]", peer.latencies[result.model], "recorded"))
    return bars


def _panel(x: int, y: int, model: str, bars: list[_Bar]) -> list[str]:
    name = model if len(model) <= _NAME_CHARACTERS else "…" + model[-_NAME_CHARACTERS:]
    parts, longest = [_text(x, y, name, "strong")], max(bar.value for bar in bars)
    for label, value, kind in bars:
        y, length, style = y + _LINE, value / longest * _LONGEST_BAR, "strong" if kind == "ours" else "plain"
        parts += [
            _text(x, y, label, style),
            f'<rect class="{kind}" x="{x + _LABEL}" y="{y - 11}" width="{length:.1f}" height="13"/>',
            _text(x + _LABEL + length + 6, y, f"{value:.2f}", style),
        ]
    return parts


def _footnotes(latencies: list[Result], methods: dict[str, int]) -> list[str]:
    notes = ["The floor is the time that reading a step's bytes takes"]
    bandwidths = {str(it.notes.get("floor_gb_s", "")) for it in latencies} - {""}
    notes[0] += f", at {bandwidths.pop()} GB/s." if len(bandwidths) == 1 else "."
    if any(it.model in SHAPES for it in latencies):
        notes[0] += " Built-in shapes have random weights."
    if methods:
        notes.append("Hatched bars were not run by this benchmark:")
        notes += [f"[{mark}] {method}" for method, mark in methods.items()]
    return [line for note in notes for line in textwrap.wrap(note, _NOTE_CHARACTERS)]


def _text(x: float, y: float, text: str, style: str) -> str:
    legal = "".join(it if it.isprintable() else "?" for it in text)  # XML has no escape for a control code.
    return f'<text class="{style}" x="{x:.0f}" y="{y}">{escape(legal)}</text>'
