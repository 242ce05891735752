"""Opens a checkpoint's tensor files. They are mapped, so nothing is read until it is used."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from graphsafe.errors import CheckpointError, brief, first_line
from graphsafe.models.config import read_json

_READ_A_MAPPING_BYTES = 64 << 20


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.tensors: dict[str, Tensor] = {}  # For their shapes and types.
        self._paths: dict[str, Path] = {}
        for path in _files(folder):
            found = _open(path)
            if repeated := found.keys() & self.tensors.keys():
                raise CheckpointError(
                    f"{path} repeats {brief(min(repeated))}: the folder mixes two checkpoints"
                )
            self.tensors |= found
            self._paths |= dict.fromkeys(found, path)

    def read(self, names: Iterable[str]) -> Iterator[Tensor]:
        """What is read through a mapping stays in the process's memory, so each serves only a little."""
        mappings: dict[Path, Any] = {}
        served = 0
        for name in names:
            if (path := self._paths[name]).suffix != ".safetensors":
                yield self.tensors[name]
                continue
            if served > _READ_A_MAPPING_BYTES:
                mappings, served = {}, 0
            if path not in mappings:
                mappings[path] = safetensors.safe_open(path, "pt")
            served += self.tensors[name].nbytes
            yield mappings[path].get_tensor(name)


def _files(folder: Path) -> list[Path]:
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        whole, index = folder / f"{stem}.{suffix}", folder / f"{stem}.{suffix}.index.json"
        shards = sorted(folder.glob(f"{stem}-*.{suffix}"))
        if whole.exists():
            return [whole]
        # An index with no shards at all is a leftover of a format that was not downloaded.
        if index.exists() and (listed := _listed_in(index)) and any(path.exists() for path in listed):
            return listed
        if shards:
            return shards
    return sorted(folder.glob("*.safetensors"))


def _listed_in(index: Path) -> list[Path]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names")
    if outside := [name for name in files.values() if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise CheckpointError(f"{index} names {brief(outside[0])}, which is outside its folder")
    return [index.parent / name for name in sorted(set(files.values()))]


def _open(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise CheckpointError(f"cannot open {path}: {error.strerror}; download it again") from None
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
        return {name: value for name, value in content.items() if isinstance(value, Tensor)}
    except Exception as error:  # Both parsers raise many types.
        problem = "truncated, damaged, or holds more than tensors"
        raise CheckpointError(f"{path} is {problem}; download it again ({first_line(error)[:120]})") from None
