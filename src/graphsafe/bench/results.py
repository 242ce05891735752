"""What a workload reports, and how that is printed, saved and read back."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from graphsafe.errors import InputError

_COLUMNS = "{:<18} {:<42} {:>9}  {:<14} {:>9} {:>6}  {}"
HEADING = _COLUMNS.format("model", "figure", "value", "against", "", "ratio", "").rstrip() + "\n"


@dataclass(frozen=True)
class Row:
    figure: str
    unit: str
    value: float
    against: dict[str, float] = field(default_factory=dict)  # In the same unit.
    notes: dict[str, Any] = field(default_factory=dict)

    def ratio(self, other: str) -> float | None:
        """A rate's is inverted, so that above 1 always means slower."""
        ours, theirs = self.value, self.against[other]
        above, below = (theirs, ours) if self.unit == "tokens/s" else (ours, theirs)
        return above / below if below else None


@dataclass(frozen=True, kw_only=True)
class Result(Row):
    """A row with its conditions, so that a saved line stands alone."""

    model: str
    workload: str
    repeats: int
    device: str
    dtype: str
    graphs: str
    torch: str

    def as_json(self) -> str:
        return json.dumps(asdict(self)) + "\n"

    def as_text(self) -> str:
        """A line for each thing that it is compared with."""
        others = [(name, number(it), number(self.ratio(name))) for name, it in self.against.items()]
        first, *rest = others or [("", "", "")]
        notes = "; ".join(
            f"{name} {number(it) if isinstance(it, float) else it}" for name, it in self.notes.items()
        )
        lines = [(self.model, f"{self.figure}, {self.unit}", number(self.value), *first, notes)]
        lines += [("", "", "", *other, "") for other in rest]
        return "".join(_COLUMNS.format(*line).rstrip() + "\n" for line in lines)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 1000 or value == int(value) else 2 if value >= 10 else 3}f}"


def read_results(path: Path) -> list[Result]:
    try:
        data = path.read_bytes()
        lines = data.decode(json.detect_encoding(data)).splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    results = []
    for place, line in enumerate(lines, 1):
        try:
            results += [msgspec.json.decode(line, type=Result)] if line.strip() else []
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}, line {place} is not a line of `bench --json`: {error}") from None
    if not results:
        raise InputError(f"{path} is empty")
    return results
