"""Reads `device_map`, which says on which device each layer lies."""

import numbers
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from graphsafe.engine.placement import choose_device
from graphsafe.errors import InputError, brief

_LAYERS = re.compile(r"\s*(\d{1,9})\s*(?:(-)\s*(\d{1,9})?\s*)?", re.ASCII)
_EXAMPLE = '{"0-11": "cuda:0", "12-": "cpu"} or "0-11=cuda:0,12-=cpu"'


class _Entry(NamedTuple):
    first: int
    last: int | None  # None for the model's last.
    device: torch.device


class DeviceMap:
    def __init__(self, given: object) -> None:
        if isinstance(given, str):
            pairs: list[tuple[object, object]] = [
                it.partition("=")[::2] for it in given.split(",") if it.strip()
            ]
        else:
            pairs = [*given.items()] if isinstance(given, Mapping) else []
        if not pairs:
            raise InputError(f"device_map must be like {_EXAMPLE}, not {brief(given)}")
        entries = [_Entry(*_read_layers(layers), _read_device(device)) for layers, device in pairs]
        self._entries = sorted(entries, key=lambda it: it.first)

    @property
    def main_device(self) -> torch.device:
        """The first GPU, if there is one."""
        return min((it.device for it in self._entries), key=lambda it: it.type == "cpu")

    def by_layer(self, count: int) -> list[torch.device]:
        devices: list[torch.device] = []
        for first, last, device in self._entries:
            if (highest := first if last is None else last) >= count:
                raise InputError(
                    f"device_map names layer {highest}, and the model has layers 0 to {count - 1}"
                )
            if first < len(devices):
                raise InputError(f"device_map places layer {first} twice")
            if first > len(devices):
                raise _missing(len(devices), first - 1, count)
            devices += [device] * ((count if last is None else last + 1) - first)
        if len(devices) < count:
            raise _missing(len(devices), count - 1, count)
        return devices


def _read_layers(layers: object) -> tuple[int, int | None]:
    if isinstance(layers, range) and layers and layers.step == 1 and layers.start >= 0:
        return layers.start, layers.stop - 1
    if isinstance(layers, (numbers.Integral, str)) and (found := _LAYERS.fullmatch(str(layers))):
        first, last = int(found[1]), found[3] if found[2] else found[1]
        if last is None or int(last) >= first:
            return first, None if last is None else int(last)
    raise InputError(f"device_map: {brief(layers)} is not a layer or a range of them, as in {_EXAMPLE}")


def _read_device(name: object) -> torch.device:
    spelt = str(name).strip()
    try:
        if spelt in ("auto", ""):
            raise InputError(f"each range needs a device's name, as in {_EXAMPLE}")
        return choose_device(f"cuda:{spelt}" if spelt.isdecimal() else spelt)
    except InputError as error:
        raise InputError(f"device_map: {error}") from None


def _missing(first: int, last: int, count: int) -> InputError:
    layers = f"layer {first}" if first == last else f"layers {first} to {last}"
    return InputError(f"device_map misses {layers}; the model has layers 0 to {count - 1}")
