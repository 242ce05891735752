"""A number that lives on the device, and promotes and rounds as a Python number would."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch

from graphsafe.runtime import private, selections

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_READS: tuple[str, ...] = (
    "float",
    "int",
    "index",
    "bool",
    "hash",
    "round",
    "floor",
    "ceil",
    "trunc",
    "format",
    "repr",
    "str",
)
_READS += ("divmod", "rdivmod", "lshift", "rlshift", "rshift", "rrshift")
# For these, torch keeps a Python number in float32 beside a half-precision tensor.
_SCALING = {"add", "sub", "mul", "div", "truediv", "true_divide"}
_HALVES = (torch.float16, torch.bfloat16)


class Number(torch.Tensor):
    """A tensor, so that C code cannot read it unseen. `exact` has 64 bits, as Python's numbers do."""

    exact: torch.Tensor
    rounded: torch.Tensor  # What `torch.tensor(number)` would give.

    @staticmethod
    def of(exact: torch.Tensor) -> Number:
        rounded = exact.to(torch.get_default_dtype()) if exact.is_floating_point() else exact
        number = rounded.as_subclass(Number)
        number.exact, number.rounded = exact, rounded
        return number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` falls back on."""
        return type(example(self))

    def __getattr__(self, name: str) -> Any:
        """Such as `is_integer`."""
        if name.startswith("_") or name in ("exact", "rounded") or not hasattr(example(self), name):
            raise AttributeError(f"a number that is named in data= has no attribute {name!r}")
        return getattr(_value(self), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_torch_function():
            return _apply(func, args, kwargs or {})


def replace_numbers(function: Callable[[Number], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([replace_numbers(function, item) for item in value])
    if type(value) is dict:
        return {name: replace_numbers(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, Number) else value


def read(value: Any) -> Any:
    return replace_numbers(_value, value)


def _value(number: Number) -> Any:
    """Not by `item`, which nobody would hear of inside `torch.LongTensor([number])`."""
    kind = type(example(number))
    return float(number.exact) if kind is float else kind(int(number.exact))


def example(number: Number) -> float:
    """A Python number of the same kind."""
    return 1.0 if number.exact.is_floating_point() else True if number.exact.dtype == torch.bool else 1


def _apply(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return func(args[0].rounded)
    if name in ("__getitem__", "__setitem__") and not isinstance(args[0], Number):
        return _index(*args)
    operands = args[1:] if func is torch.where else args
    partner = next(
        (it for it in operands if isinstance(it, torch.Tensor) and not isinstance(it, Number)), None
    )

    def lower(number: Number) -> torch.Tensor:
        if partner is None:
            return number.rounded.clone()
        if partner.ndim and not number.exact.is_floating_point():  # It promotes nothing, and may be a size.
            return number.exact.to(partner.device)
        kind = 1.0 if "div" in name and "floor" not in name and not kwargs else example(number)
        return number.exact.to(partner.device, torch.result_type(partner, kind))

    scales = len(args) == 2 and name.strip("_").removeprefix("r") in _SCALING
    if scales and partner is not None and partner.dtype in _HALVES:
        wide = [
            it.exact.float() if isinstance(it, Number) else it.float() if torch.is_tensor(it) else it
            for it in args
        ]
        result = func(*wide, **read(kwargs))
        return partner.copy_(result) if result is wide[0] else result.to(partner.dtype)
    try:
        return func(*replace_numbers(lower, args), **replace_numbers(lower, kwargs))
    except (TypeError, RuntimeError):  # It takes no tensor there, or not one of that type.
        if isinstance(next(iter(args), None), Number) and hasattr(torch.Tensor, name):
            raise
    return func(*read(args), **read(kwargs))


def _index(tensor: torch.Tensor, index: Any, *assigned: Any) -> Any:
    """torch would read a lone integer index on the host."""
    index = index if type(index) is tuple else (index,)
    places = [at for at, it in enumerate(index) if isinstance(it, Number)]
    basic = all(it is None or it is ... or isinstance(it, (int, slice, Number)) for it in index)
    if len(places) == 1 and basic and index[places[0]].exact.dtype == torch.int64:
        before, after = index[: places[0]], index[places[0] + 1 :]
        from_end = any(it is ... for it in before)
        skipped = sum(type(it) is not int for it in (after if from_end else before))
        whole = tensor[(*before, slice(None), *after)]
        tensor, index = (
            selections.select(whole, -1 - skipped if from_end else skipped, index[places[0]].exact),
            (...,),
        )
        if not assigned:
            return tensor
    if not assigned:
        return tensor[read(index)]
    tensor[read(index)] = replace_numbers(lambda it: it.exact.to(tensor.device, tensor.dtype), assigned[0])
    return None


def _binary(name: str, *, reflected: bool) -> Callable[[Number, Any], Any]:
    function = getattr(operator, name)

    def method(self: Number, other: Any) -> Any:
        pair = (other, self) if reflected else (self, other)
        if not isinstance(other, (Number, numbers.Real)):
            return _apply(function, pair, {}) if isinstance(other, torch.Tensor) else function(*read(pair))
        whole = all(isinstance(it, numbers.Integral) for it in replace_numbers(example, pair))
        if name == "pow" and whole and (isinstance(pair[1], Number) or pair[1] < 0):
            return function(*read(pair))  # The exponent's sign decides the result's type.
        whole = whole and name != "truediv"
        dtype, kind = (torch.int64, int) if whole else (torch.float64, float)
        exact = [
            it.exact.to(dtype) if isinstance(it, Number) else self.exact.new_full((), kind(it), dtype=dtype)
            for it in pair
        ]
        return Number.of(function(*exact))

    return method


def _unary(name: str) -> Callable[[Number], Number]:
    return lambda self: Number.of(getattr(operator, name)(self.exact * 1))


def _reading(name: str) -> Callable[..., Any]:
    def method(self: Number, *rest: Any) -> Any:
        value = _value(self)
        return operator.index(value) if name == "index" else getattr(value, f"__{name}__")(*read(rest))

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Number, f"__{_name}__", _binary(_name, reflected=False))
for _name in _ARITHMETIC:
    setattr(Number, f"__i{_name}__", _binary(_name, reflected=False))  # Numbers are immutable.
    setattr(Number, f"__r{_name}__", _binary(_name, reflected=True))
for _name in ("neg", "pos", "abs"):
    setattr(Number, f"__{_name}__", _unary(_name))
for _name in _READS:
    setattr(Number, f"__{_name}__", _reading(_name))
