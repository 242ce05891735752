"""Accounts for each call of something that is not a Python function, and so has no frame to follow."""

from __future__ import annotations

import functools
import re
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import currentframe
from itertools import chain
from types import FrameType
from typing import Any

import torch

from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.guards.access import attributes_of
from graphsafe.runtime.guards.changes import spell
from graphsafe.runtime.guards.natures import Nature, native_base, traits_of
from graphsafe.runtime.guards.torchscript import unseen_work
from graphsafe.runtime.guards.watchlist import MISSING
from graphsafe.runtime.operators import tensors_in
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import called_from, is_inside, is_users_frame, user_line
from graphsafe.runtime.structure import constant
from graphsafe.runtime.tracing import natives
from graphsafe.runtime.tracing.ambient import Ambient
from graphsafe.runtime.tracing.bytecode import ITERATE, SHOW, TRUTH
from graphsafe.runtime.tracing.caches import Caches
from graphsafe.runtime.tracing.chains import Chains
from graphsafe.runtime.tracing.control_flow import raises_if_true
from graphsafe.runtime.tracing.launches import Args, Keywords, Launches
from graphsafe.runtime.tracing.listener import Listener
from graphsafe.runtime.tracing.natives import Deed
from graphsafe.runtime.tracing.reads import Reads
from graphsafe.runtime.tracing.refusals import CLONE_INSTEAD
from graphsafe.runtime.tracing.schemas import schema_parts
from graphsafe.runtime.tracing.warned import Warned, filters_now

_OUTSIDE = "do that outside the function, or in an @eager one"
_SPECIAL_METHODS = {
    "builtins.len": ("__len__",),
    "builtins.next": ("__next__",),
    "builtins.bool.__new__": TRUTH,
    "builtins.repr": SHOW,
    "builtins.str.__new__": SHOW,
    "builtins.format": SHOW,
}


class Calls(Launches):
    """Also guards what each call reads, and reports any that cannot be accounted for."""

    def __init__(self, listener: Listener, state: Snapshot, given: Call) -> None:
        super().__init__(listener)
        self.reads = Reads(listener, state, given, self)
        self.caches = Caches(listener, self.reads)
        self.ambient = Ambient(state)
        self.chains = Chains(self.reads)
        self.warnings: list[Warned] = []
        self._filters = warnings.filters
        self._scripts: dict[int, object] = {}

    def finish(self) -> None:
        """Guards what is only known once the call is over."""
        self.caches.finish()
        self.chains.finish()
        self.reads.finish()
        self.ambient.finish()

    def on_import(self, frame: FrameType, name: str, level: int = 0, members: Any = None) -> None:
        self.ambient.imported("." * level + name, frame.f_globals.get("__package__"), members or ())

    def unpacked(self, frame: FrameType, operands: Args) -> None:
        self.reads.on_operate(frame, ITERATE, *operands)

    def call_object(self, frame: FrameType, callee: Any, args: Args, kwargs: Keywords) -> None:
        kind = type(callee)
        nature = traits_of(kind).nature
        if kind in weakref.ProxyTypes:
            self.call(frame, self.reads.dereference(callee), args, kwargs)
        elif nature is Nature.CACHE:
            if self.caches.on_call(frame, callee, args, kwargs):
                self.call(frame, callee.__wrapped__, args, kwargs)
        elif kind is staticmethod:
            self.call(frame, callee.__wrapped__, args, kwargs)
        elif kind.__name__ == "instancemethod":  # As pybind11 wraps a method.
            self.call(frame, callee.__func__, args, kwargs)
        elif "cython" in kind.__name__:
            self.native(frame, callee, f"{callee.__module__}.{callee.__qualname__}", args, kwargs)
        elif nature is not Nature.TRUSTED:
            method = self.reads.look_up(kind, "__call__")
            if method is not MISSING:
                self.call(frame, method, args if type(method) is staticmethod else (callee, *args), kwargs)

    def native(self, frame: FrameType, callee: Any, name: str, args: Args, kwargs: Keywords) -> None:
        reads, values = self.reads, (*args, *kwargs.values())
        if args and (special := _special_case(name)):
            special(self, frame, args, kwargs)
            return
        if args and name in _SPECIAL_METHODS:
            inspects = _SPECIAL_METHODS[name] is SHOW
            (reads.on_inspect if inspects else reads.on_operate)(frame, _SPECIAL_METHODS[name], args[0])
            return
        deed = natives.deed_of(name)
        if name.startswith("numpy."):
            self.ambient.uses_numpy = True
            deed = Deed.CLOCK if _names_the_present(values) else deed
        elif name.startswith(("decimal.", "_decimal.")):
            self.ambient.uses_decimal = True
        if self.on_device(frame, deed, name, args):
            return
        match deed:
            case _ if name in _NEED_ARGUMENTS:
                self._without_arguments(frame, name)
            case Deed.NOTHING if name.endswith(".is_capturing") and raises_if_true(frame):
                reason = "this code raises an error if it is captured"
                self._listener.hazard(Fallback("H6", reason, *user_line(frame)))
            case Deed.STORES | Deed.COPIES:
                for value in args[: 1 if deed is Deed.STORES else None]:
                    reads.touch(frame, value)
            case Deed.COMPUTES:
                reads.inspect(frame, values)
            case Deed.APPLIES:
                reads.inspect(frame, values)
                if not self._applies_a_builtin(frame, name, args, values):
                    for value in filter(callable, values):
                        self.applied(frame, value)
            case Deed.EXCEPTION:
                if frame.f_globals.get("__name__") != "contextlib" and not self.ambient.ask_for_exception():
                    self.unaccounted(frame, name)
            case Deed.FRAME:  # A function's own frame is the same in each call, unlike its callers'.
                own = (1,) if frame.f_code is currentframe.__code__ else (0,)
                if tuple(args) not in ((), own):
                    self.unaccounted(frame, name)
            case Deed.PLACE:
                for value in args if is_users_frame(frame) or name.endswith("offset") else ():
                    reads.place_of(frame, name.rpartition(".")[2], value)
            case Deed.GETS | Deed.SETS:
                self._setting(frame, callee, name, args, kwargs)
            case Deed.PRINTS:
                reason = "output is written, which a replay would not repeat"
                self._listener.effect(
                    Fallback("H12", reason, *user_line(frame), "write it in an @eager function")
                )
            case Deed.EXTENSION:
                self._extension(frame, callee, name, values)
            case Deed.UNKNOWN:
                self.unaccounted(frame, name)

    def unaccounted(self, frame: FrameType, name: str) -> None:
        if name.endswith("env") and frame.f_globals.get("__name__") == "os":
            return  # `os.environ` also notes the change in a dictionary, which is guarded.
        shown = re.sub(
            r"^(builtins|_?io)\.(?=\w+$)|\.__(new|call)__$", "", re.sub(r"^(posix|nt)\.", "os.", name)
        )
        reason = f"it calls `{shown}`, which may read or change something that no guard can follow"
        remedy = CLONE_INSTEAD if name.startswith("torch.Storage") and is_inside("copy") else _OUTSIDE
        self._listener.effect(Fallback("H12", reason + called_from(frame), *user_line(frame), remedy))

    def guard_warning_filters(self) -> None:
        self.reads.state.guard_value("warnings.filters", "warnings.filters", filters_now)

    def applied(self, frame: FrameType, function: Any) -> None:
        """Code in C will call this, with arguments that cannot be seen."""
        if traits_of(type(function)).nature is Nature.CACHE or function is next:
            self.unaccounted(frame, getattr(function, "__qualname__", "a cached function"))
        else:
            self.call(frame, function, (), {})

    def _applies_a_builtin(self, frame: FrameType, name: str, args: Args, values: Args) -> bool:
        """True if it is given `getattr` or `id`, and what that will be applied to is known and guarded."""
        if name.endswith("functools.reduce") and len(args) > 1 and args[0] is getattr:
            if type(args[1]) not in (list, tuple):
                return False
            owner, *names = chain(args[2:], args[1])
            return all(type(it) is str for it in names) and self.chains.follow(frame, owner, names)
        if name in _MAP_OVER_ITEMS and len(values) == 2 and any(it is id for it in values):
            return self.reads.identify_each(values[values[0] is id])
        return False

    def _without_arguments(self, frame: FrameType, name: str) -> None:
        if name == "builtins.globals":
            self.reads.namespace(frame.f_globals)
        elif name != "builtins.vars" and (
            is_users_frame(frame) or name not in ("builtins.id", "builtins.hash")
        ):
            self.unaccounted(frame, name)

    def _extension(self, frame: FrameType, callee: Any, name: str, values: Args) -> None:
        """Given tensors or their addresses, it is taken to launch work, which a capture then has to show."""
        self.reads.inspect(frame, [it for it in values if isinstance(it, (list, tuple, dict))])
        is_exposed = self._exposed_at == self._listener.operation_count
        if not (is_exposed or tensors_in(values)):
            shown = "unnamed" if name.endswith(".") else f"`{name}`,"
            reason = f"it calls {shown} native code that may read or change anything{called_from(frame)}"
            self._listener.effect(Fallback("H8", reason, *user_line(frame), _OUTSIDE))
        elif not self._listener.busy and (not is_exposed or type(callee) is types.BuiltinFunctionType):
            self._listener.opaque_launch(user_line(frame), triton=False, exposed=None)

    def _setting(self, frame: FrameType, callee: Any, name: str, args: Args, kwargs: Keywords) -> None:
        """A flag is guarded before the call reads or sets it, so one that it leaves changed is noticed."""
        getter = callee
        if natives.deed_of(name) is Deed.SETS:
            module = sys.modules.get(callee.__module__)
            getter = getattr(module, callee.__name__.replace("set", "get"), None)
            args, kwargs = args[:-1], {}
        values = (*args, *kwargs.values())
        if tensors_in(values):
            return  # What it says of a tensor follows from the tensor's layout.
        with suppress(TypeError, RuntimeError):
            if (
                getter
                and all(map(constant, values))
                and (read := partial(getter, *args, **kwargs))() == read()
            ):
                self.reads.state.guard_value(f"{name}()", (id(getter), *args, *kwargs.items()), read)
                return
        self.unaccounted(frame, name)

    def _attribute(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        if len(args) < 2:
            self.unaccounted(frame, "builtins.getattr")
        elif isinstance(args[1], str):
            self.reads.names.add(args[1])
            self.reads.on_attribute(frame, args[1], args[0])

    def _all_attributes(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        self.reads.all_attributes(frame, args[0])

    def _keyed(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        self.reads.keyed(frame, args[0], args[1] if len(args) > 1 else MISSING)

    def _identity(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        if is_users_frame(frame):  # The libraries only ask so as to visit each object once.
            self.reads.identify(args[0])

    def _hash(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        if is_users_frame(frame):
            self.caches.comes_again(args[0])

    def _weakly(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        self.reads.identify(args[0])  # A weak dictionary is about to look for it.

    def _dereference(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        self.reads.dereference(args[0])

    def _import(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        self.on_import(frame, args[0])

    def _partial(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        self.call(frame, args[0].func, (*args[0].args, *args[1:]), {**args[0].keywords, **kwargs})

    def _construct(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        kind, *rest = args
        self.reads.look_up(kind, "__new__")
        self.reads.look_up(kind, "__init__")
        if (base := native_base(kind)) is not object and traits_of(kind).nature is not Nature.TRUSTED:
            self.native(frame, base, natives.method_name(base, "__new__"), rest, kwargs)

    def _get_attributes(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        """`operator.attrgetter`. Without an argument, it is given to C."""
        owner = args[1] if len(args) > 1 else MISSING
        if not all(self.chains.follow(frame, owner, it.split(".")) for it in args[0].__reduce__()[1]):
            self.unaccounted(frame, "operator.attrgetter")

    def _call_method(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        """`operator.methodcaller`."""
        make, parts = args[0].__reduce__()
        name, *rest = chain(getattr(make, "args", ()), parts)
        owner = args[1] if len(args) > 1 else MISSING
        self._attribute(frame, (owner, name), {})
        kind: type = torch.Tensor if owner is MISSING else type(owner)
        if (method := self.reads.look_up(kind, name)) is not MISSING:
            self.call(frame, method, (owner, *rest), {})

    def _format(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        self.reads.inspect(frame, [*args, *kwargs.values()])
        if not self.chains.follow_fields(frame, args[0], args[1:], kwargs):
            self.unaccounted(frame, "str.format")

    def _subclasses(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        kind = args[0]
        path = f"{kind.__name__}.__subclasses__()"
        self.reads.state.guard_value(path, (id(kind), path), partial(_weak_subclasses, kind))

    def _pydantic(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        """A validator or serializer never changes, and does only what its schema says."""
        parts = schema_parts(args[0])
        if parts is None:
            self.unaccounted(frame, type(args[0]).__name__)
            return
        values = [*args[1:], *kwargs.values()]
        self.reads.inspect(frame, [*values, *filter(None, map(attributes_of, values))])
        for default in parts.defaults:
            self.reads.state.pin("a field's default", default)
        for function in parts.functions:
            self.reads.state.pin("a field's function", function)
            self.applied(frame, function)

    def _script(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        script, state = args[0], self.reads.state
        self.reads.inspect(frame, [*args[1:], *kwargs.values()])
        if id(script) not in self._scripts:
            self._scripts[id(script)] = script
            if deed := unseen_work(script):
                self._listener.hazard(Fallback("H8", f"this TorchScript {deed}", *user_line(frame)))
            elif state.unknown:
                reason = f"this TorchScript holds `{spell(state.unknown).path}`, whose state lies in C++"
                self._listener.hazard(Fallback("H8", reason, *user_line(frame)))

    def _warn(self, frame: FrameType, args: Args, kwargs: Keywords) -> None:
        warned = Warned.by_call(frame, *args, **kwargs)
        if warnings.filters is self._filters and not warned.would_raise():
            self.warnings.append(warned)
            key = id(warned.category), str(warned.message), warned.line
            self.reads.state.guard_value("warnings.filters", key, warned.would_raise)
        elif warned.action() != "ignore":
            reason = "it warns under filters that it sets itself, or that make the warning an error"
            self._listener.effect(Fallback("H12", reason, *user_line(frame), "warn in an @eager function"))


Special = Callable[[Calls, FrameType, Args, Keywords], None]
_MAP_OVER_ITEMS = {f"builtins.{it}" for it in ("map.__new__", "sorted", "min", "max", "list.sort")}
_NEED_ARGUMENTS = {
    f"builtins.{it}" for it in ("globals", "vars", "id", "hash", "getattr", "setattr", "hasattr")
}
_SPECIAL_CASES: tuple[tuple[str, Special], ...] = (
    (r"builtins\.(get|has|set|del)attr", Calls._attribute),
    (r"(?!torch\.Script).*\.__(getattribute|setattr|delattr)__", Calls._attribute),
    (r"builtins\.(vars|object\.__(reduce(_ex)?|getstate)__)", Calls._all_attributes),
    (r"(builtins\.dict|collections\.\w+[dD]ict)\.(get|pop|setdefault|__(contains|\w+item)__)", Calls._keyed),
    (r"builtins\.id", Calls._identity),
    (r"builtins\.hash", Calls._hash),
    (r"builtins\.__import__", Calls._import),
    (r"(builtins\.type|pybind11_builtins\.pybind11_type)\.__call__", Calls._construct),
    (r"(torch\._TensorMeta|_ctypes\.PyC\w+Type)\.__call__", Calls._construct),
    (r".*\.__subclasses__", Calls._subclasses),
    (r"builtins\.str\.format(_map)?", Calls._format),
    (r"pydantic_core\.[\w.]*Schema(Validator\.validate_\w+|Serializer\.to_(python|json))", Calls._pydantic),
    (r"functools\.partial\.__call__", Calls._partial),
    (r"weakref\.ReferenceType\.__new__|_weakref\.proxy", Calls._weakly),
    (r"weakref\.ReferenceType\.__call__", Calls._dereference),
    (r"operator\.attrgetter\.__call__", Calls._get_attributes),
    (r"operator\.methodcaller\.__call__", Calls._call_method),
    (r"torch\.(ScriptMethod|(jit\.)?ScriptFunction)\.__call__", Calls._script),
    (r"_warnings\.warn", Calls._warn),
)  # fmt: skip


@functools.cache
def _special_case(name: str) -> Special | None:
    return next((case for pattern, case in _SPECIAL_CASES if re.fullmatch(pattern, name)), None)


def _weak_subclasses(kind: type) -> list[weakref.ref[type]]:
    return [*map(weakref.ref, type.__subclasses__(kind))]


def _names_the_present(values: Args) -> bool:
    """NumPy reads the clock when it is asked to make a date of these words."""
    items = (it for value in values for it in (value if type(value) in (list, tuple) else (value,)))
    return any(type(it) is str and it.lower() in ("now", "today") for it in items)
