"""The exceptions that graphsafe raises, and the checks on plain values that every layer shares."""

import numbers
import reprlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


class InputError(ValueError):
    """An argument, prompt or file that cannot be used. The message names the cause."""

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # The argument at fault, where one is.


class CheckpointError(InputError):
    """A model that cannot be found or loaded."""


class TooLongError(InputError):
    """More tokens than the model's context takes."""


class PromptError(InputError):
    """Says which of several prompts is at fault."""

    index: int
    cause: str


class EngineError(RuntimeError):
    """A step failed, as it does when the device has. The cause is chained."""


class HazardError(RuntimeError):
    """A call that cannot be replayed safely, where running it eagerly is forbidden or impossible."""

    def __init__(self, hazard: str, reason: str, file: str, line: int, remedy: str = "") -> None:
        super().__init__(hazard, reason, file, line, remedy)
        self.hazard, self.reason, self.file, self.line, self.remedy = hazard, reason, file, line, remedy

    def __str__(self) -> str:
        advice = f"; {self.remedy}" if self.remedy else ""
        return f"{self.file}:{self.line}: {self.reason}{advice} [{self.hazard}]"


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Whatever is refused inside is this field's fault."""
    try:
        yield
    except InputError as error:
        error.field = field
        raise


def brief(value: object) -> str:
    """A user's value for an error message: quoted, on one line and short."""
    return _BRIEF.repr(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise InputError(f"{name} must be an integer {wanted}, not {brief(value)}", field=name)


def require_number(name: str, value: object, low: float, high: float, *, above_low: bool = False) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value <= high:
        inside = not value <= low if above_low else not value < low
        if inside:
            return float(value)
    wanted = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"
    raise InputError(f"{name} must be a number {wanted}, not {brief(value)}", field=name)


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {brief(value)}", field=name)
    return value


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}", field=name)
    return value
