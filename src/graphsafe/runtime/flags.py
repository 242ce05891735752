"""torch's global flags that a function sets round part of its work, where a replay runs that part again."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.utils.deterministic


class Flag(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]

    def value(self) -> Any:
        """None if torch will not say, as for an older spelling of a precision once a newer one is in use."""
        try:
            return self.read()
        except (AttributeError, RuntimeError):
            return None


def _attribute(path: str) -> Flag:
    *owners, name = path.split(".")
    owner: Any = torch
    for step in owners:
        owner = getattr(owner, step, None)
    return Flag(partial(getattr, owner, name), partial(setattr, owner, name))


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


_CUDA = torch.backends.cuda
# One that sets others as well comes before them.
_FLAGS = (
    Flag(torch.get_default_dtype, torch.set_default_dtype),
    Flag(torch.get_num_threads, torch.set_num_threads),
    Flag(_determinism, lambda it: torch.use_deterministic_algorithms(it[0], warn_only=it[1])),
    Flag(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    Flag(_CUDA.fp16_bf16_reduction_math_sdp_allowed, _CUDA.allow_fp16_bf16_reduction_math_sdp),
    *(
        Flag(getattr(_CUDA, f"{kernel}_sdp_enabled"), getattr(_CUDA, f"enable_{kernel}_sdp"))
        for kernel in ("flash", "mem_efficient", "cudnn", "math")
    ),
    _attribute("utils.deterministic.fill_uninitialized_memory"),
    *(_attribute(f"backends.mkldnn.{it}") for it in ("enabled", "deterministic")),
    *(_attribute(f"backends.cudnn.{it}") for it in ("enabled", "deterministic", "benchmark", "allow_tf32")),
    *(
        _attribute(f"backends.{it}.fp32_precision")
        for it in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
    ),
    *(
        _attribute(f"backends.cuda.matmul.allow_{it}")
        for it in (
            "fp16_reduced_precision_reduction",
            "bf16_reduced_precision_reduction",
            "fp16_accumulation",
        )
    ),
)

# The guards name each of them by the function of torch's that reads or sets it.
_GUARDED_AS = re.compile(
    r"torch\.[\w.]*(cudnn_\w+|mkldnn_(enabled|deterministic)|sdp_use_\w+|_sdp_enabled|fp32_precision\w*"
    r"|deterministic_algorithms\w*)\(\)"
)


def is_flag(path: str) -> bool:
    """True if a change of this guarded value is one that `Switches` repeat."""
    return _GUARDED_AS.fullmatch(path) is not None


class Switches(NamedTuple):
    """How the flags at some point of a call differ from those that it began with."""

    values: tuple[tuple[Flag, Any], ...]
    device: torch.device | None

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.device is not None:
                stack.enter_context(self.device)
            stack.callback(_write, [(flag, flag.value()) for flag, _ in self.values])
            _write(self.values)
            yield


class Flags:
    """Their values at the start of a call."""

    def __init__(self) -> None:
        self._values, self._device = [*map(Flag.value, _FLAGS)], torch.get_default_device()

    def switches(self, *, with_device: bool) -> Switches | None:
        """An operator is told its device, so only a section needs the default one."""
        now = zip(_FLAGS, map(Flag.value, _FLAGS), self._values, strict=True)
        values = tuple([(flag, value) for flag, value, before in now if value != before])
        device = torch.get_default_device() if with_device else self._device
        if device != self._device:
            return Switches(values, device)
        return Switches(values, None) if values else None


def run_with(switches: Switches | None, function: Callable[..., Any], *args: Any) -> Any:
    if switches is None:
        return function(*args)
    with switches.applied():
        return function(*args)


def _write(values: Iterable[tuple[Flag, Any]]) -> None:
    for flag, value in values:
        if value is not None and flag.value() != value:
            flag.write(value)
