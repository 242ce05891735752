"""Guards state of the process that a call reads without naming it: modules, registries and contexts."""

from __future__ import annotations

import abc
import importlib.util
import sys
from collections.abc import Iterable
from functools import partial
from types import ModuleType

from graphsafe.runtime.guards import Snapshot


class Ambient:
    """All are guarded after the call, as the next will find them. A first import, for one, is set-up."""

    def __init__(self, state: Snapshot) -> None:
        self.uses_numpy = self.uses_decimal = False
        self._state = state
        self._imports: dict[str, None] = {}
        self._members: dict[tuple[str, str], None] = {}
        self._searches: dict[str, None] = {}
        self._subclass_tests: dict[tuple[int, int], tuple[type, type]] = {}
        self._handling = id(sys.exception())  # What the caller handles, which its own frames keep alive.
        self._asked_for_exception = False

    def imported(self, name: str, package: str | None, members: Iterable[str] = ()) -> None:
        name = importlib.util.resolve_name(name, package)
        self._imports |= dict.fromkeys((name.partition(".")[0], name))
        self._members |= dict.fromkeys((name, it) for it in members)

    def searched(self, name: str, package: str | None) -> None:
        self._searches[importlib.util.resolve_name(name, package)] = None

    def tested(self, kind: type, base: type) -> None:
        self._subclass_tests[id(kind), id(base)] = kind, base

    def ask_for_exception(self) -> bool:
        """False if the answer is an exception from outside the call, which no guard follows."""
        if id(sys.exception()) != self._handling:
            return True
        self._asked_for_exception = sys.exception() is None
        return self._asked_for_exception

    def finish(self) -> None:
        state = self._state
        for name in self._imports:
            state.guard_entry(f"sys.modules[{name!r}]", sys.modules, name, deep=False)
        self._searches |= {f"{name}.{it}": None for name, it in self._members if _lacks(name, it)}
        for name in (*self._searches, *(it for it in self._imports if it not in sys.modules)):
            state.guard_value(f"the place of the module {name}", ("module", name), partial(_place_of, name))
        if tests := [it for it in self._subclass_tests.values() if it[1] not in it[0].__mro__]:
            state.guard_value("the virtual subclasses of an ABC", "registry", _Registered(tests).answers)
        if self._asked_for_exception:
            state.guard_value("sys.exception()", "exception", _handles_nothing)
        if self.uses_numpy:
            state.guard_value("numpy.geterr()", "numpy", sys.modules["numpy"].geterr)
        if self.uses_decimal:
            state.guard_value("decimal.getcontext()", "decimal", _decimal_context)


class _Registered:
    """Any `register` in the process moves the token on, and only then are the tests made again."""

    def __init__(self, tests: Iterable[tuple[type, type]]) -> None:
        self._tests = [*tests]
        self._token: object = None
        self._answers: tuple[bool | None, ...] = ()

    def answers(self) -> object:
        if (token := abc.get_cache_token()) != self._token:
            self._answers, self._token = tuple(_is_subclass(*it) for it in self._tests), token
        return self._answers


def _is_subclass(kind: type, base: type) -> bool | None:
    try:
        return issubclass(kind, base)
    except TypeError:  # A protocol with data members.
        return None


def _lacks(name: str, member: str) -> bool:
    """True if `from name import member` would look for a file, and has found none."""
    package = sys.modules.get(name)
    space = vars(package) if type(package) is ModuleType else {}
    return "__path__" in space and member not in space and "__getattr__" not in space


def _place_of(name: str) -> object:
    """Where an import would find it. Asking for a module below a missing package would import that."""
    while (package := name.rpartition(".")[0]) and package not in sys.modules:
        name = package
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError) as error:
        return type(error)
    return spec and (name, spec.origin)


def _handles_nothing() -> bool:
    return sys.exception() is None


def _decimal_context() -> object:
    it = sys.modules["decimal"].getcontext()
    return it.prec, it.rounding, it.Emin, it.Emax, it.capitals, it.clamp, it.traps.copy()
