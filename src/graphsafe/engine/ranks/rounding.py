"""torch's process-wide settings that change how products round. Each rank routes and drafts for itself."""

from typing import Any

from torch import backends

_SETTINGS: tuple[tuple[Any, str], ...] = (
    (backends.cuda.matmul, "fp32_precision"),
    (backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    (backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    (backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
)


def read() -> list[Any]:
    return [getattr(*setting) for setting in _SETTINGS]


def adopt(values: list[Any]) -> None:
    for (owner, name), own, value in zip(_SETTINGS, read(), values, strict=True):
        if value != own:
            setattr(owner, name, value)
