"""Finds the arguments that options name, however the caller passes them."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from graphsafe.errors import InputError, brief

Places = tuple[int | str, ...]
_NEAR_MISS = 0.93  # `input_id` for `input_ids`, but not `x1` for `x2`.


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            target = function.forward if isinstance(function, torch.nn.Module) else function
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        kinds = {parameter.kind for parameter in parameters}
        self.positional = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self._names = self.positional + [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self._required = [p.name for p in parameters if p.name in self.positional and p.default is p.empty]
        self._any_position = not parameters or inspect.Parameter.VAR_POSITIONAL in kinds
        self._any_name = inspect.Parameter.VAR_KEYWORD in kinds

    def _is_slip(self, name: str) -> bool:
        """True for a near miss of a declared name, which a `**kwargs` would swallow."""
        return bool(difflib.get_close_matches(name, self._names, cutoff=_NEAR_MISS))

    def require_accepted_by(self, option: str, other: Callable[..., Any]) -> None:
        """Refuse a function that can take the required arguments neither by position nor by keyword."""
        try:
            theirs = inspect.signature(other)
        except (TypeError, ValueError):
            return
        for args, kwargs in ((self._required, {}), ((), dict.fromkeys(self._required))):
            with suppress(TypeError):
                theirs.bind_partial(*args, **kwargs)
                return
        raise InputError(
            f"{option} must take the call's arguments ({', '.join(self._required)}), not {theirs}"
        )

    def declares(self, item: object) -> bool:
        """False for an argument that only `*args` or `**kwargs` could take."""
        return item in self._names or (type(item) is int and item < len(self.positional))

    def places(self, option: str, wanted: object) -> Places:
        """Every position and keyword by which these arguments can arrive."""
        if not isinstance(wanted, Iterable):
            raise InputError(f"{option} must list argument names or positions, not {brief(wanted)}")
        places: list[int | str] = []
        for item in [wanted] if isinstance(wanted, str) else wanted:
            if isinstance(item, str) and (
                item in self._names or (self._any_name and not self._is_slip(item))
            ):
                places += [item, self.positional.index(item)] if item in self.positional else [item]
            elif type(item) is int and item >= 0 and (item < len(self.positional) or self._any_position):
                places += [item, *self.positional[item : item + 1]]
            else:
                raise InputError(
                    f"{option} names {brief(item)}, but the arguments are ({', '.join(self._names)})"
                )
        return tuple(dict.fromkeys(places))
