"""Finds a program by name or in a file, checks its options by their annotations, and runs it."""

from __future__ import annotations

import codecs
import dataclasses
import inspect
import math
import sys
import traceback
import typing
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import msgspec

from graphsafe import programs
from graphsafe.engine.context import Context
from graphsafe.engine.params import SamplingParams
from graphsafe.errors import InputError, brief, first_line

BUILT_IN = ("self_consistency", "tree_of_thought", "graph_of_thought", "beam_search")


class Program:
    """An async function of a context. A parameter called `params` gets the sampling parameters."""

    def __init__(self, name: str, function: Callable[..., Awaitable[Any]]) -> None:
        self.name, self._function = name, function
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters or parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
            raise InputError(f"the program {name} must take a context as its first argument")
        named = [it for it in parameters[1:] if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]
        self.takes_params = any(it.name == "params" for it in named)
        offered = [it for it in named if it.name != "params" and not callable(_default(it))]
        self._required = [it.name for it in offered if it.default is it.empty]
        self.options = {it.name: _kind(it, function) for it in offered}

    def accepts(self, name: str, value: object) -> bool:
        try:
            self._converted(name, value)
        except InputError:
            return False
        return True

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        options = {}
        for name, value in given.items():
            if name not in self.options:
                known = ", ".join(self.options) or "none"
                raise InputError(f"{self.name} has no option {brief(name)}; it has {known}", field=name[:80])
            options[name] = self._converted(name, value)
        if missing := [name for name in self._required if name not in options]:
            raise InputError(f"{self.name} needs the option {missing[0]}", field=missing[0])
        return options

    async def run(self, context: Context, params: SamplingParams, options: Mapping[str, Any]) -> Any:
        """Its result, as JSON's types."""
        extra = {"params": params} if self.takes_params else {}
        return _plain(await self._function(context, **extra, **options))

    def _converted(self, name: str, value: object) -> Any:
        try:
            return msgspec.convert(value, self.options.get(name, Any), dec_hook=_path)
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"{name} cannot be {brief(value)}: {error}", field=name) from None


def find_program(where: str) -> Program:
    """A built-in name, FILE.py or FILE.py:FUNCTION."""
    if (name := where.replace("-", "_")) in BUILT_IN:
        return Program(name, getattr(programs, name))
    file, _, name = where.rpartition(":") if not Path(where).is_file() and ":" in where else (where, "", "")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"{brief(where)} is neither a file nor one of {', '.join(BUILT_IN)}")
    module = _imported(path)
    functions = {key: it for key, it in vars(module).items() if inspect.iscoroutinefunction(it)}
    own = [key for key, it in functions.items() if it.__module__ == module.__name__ and key[0] != "_"]
    likely = [key for key in ("main", path.stem, *BUILT_IN) if key in own] or own * (len(own) == 1)
    chosen = name or next(iter(likely), "")
    if chosen not in functions:
        raise InputError(
            f"{path} has no async function called {brief(name or 'main')}; "
            + (f"name one of {', '.join(own)} as {path}:NAME" if own else "define `async def main(context)`")
        )
    return Program(name or path.stem, functions[chosen])


def _imported(path: Path) -> ModuleType:
    name = f"graphsafe_program_{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))  # As for a script, its neighbours can be imported.
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell writes files.
        exec(compile(data.decode("utf-16") if wide else data, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:  # The user's file may raise anything.
        lines = [it.lineno for it in traceback.extract_tb(error.__traceback__) if it.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"cannot load {place}: {type(error).__name__}: {first_line(error)}") from None
    return module


def _path(kind: type, value: Any) -> Any:
    return kind(value) if issubclass(kind, PurePath) else value


def _default(parameter: inspect.Parameter) -> object:
    return None if parameter.default is parameter.empty else parameter.default


def _kind(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """Its annotation, or else the type of its default."""
    if parameter.annotation is parameter.empty:
        return Any if _default(parameter) is None else type(parameter.default)
    holder = type("Holder", (), {"__annotations__": {"kind": parameter.annotation}})
    try:
        names = getattr(inspect.unwrap(function), "__globals__", {})
        return typing.get_type_hints(holder, names, include_extras=True)["kind"]
    except NameError:  # Imported only for type checkers.
        return Any


def _plain(value: Any) -> Any:
    """A context is its text, except as a field of something else, where it is left out."""
    if isinstance(value, Context):
        return value.text
    if dataclasses.is_dataclass(value):
        fields = {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
        return {name: _plain(it) for name, it in fields.items() if not isinstance(it, Context)}
    if isinstance(value, Mapping):
        return {str(key): _plain(it) for key, it in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_plain(it) for it in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return msgspec.to_builtins(value, enc_hook=str)
