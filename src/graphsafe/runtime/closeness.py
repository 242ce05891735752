"""Whether two runs agree, to within what different kernels round differently."""

from __future__ import annotations

import torch

# As a share of the largest value. The same kernels differ only by the order of atomic additions.
_SAME_KERNELS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_OTHER_KERNELS = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_TF32 = 5e-3
_HUGE = 9e3


def difference(found: torch.Tensor, expected: torch.Tensor, *, same_kernels: bool) -> str | None:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype}{list(found.shape)} and not {expected.dtype}{list(expected.shape)}"
    found, expected = found.detach(), expected.detach().to(found.device)
    if found.is_complex():
        found, expected = (torch.view_as_real(it.resolve_conj()) for it in (found, expected))
    tolerance = (_SAME_KERNELS if same_kernels else _OTHER_KERNELS).get(found.dtype)
    if tolerance is None:
        raw = found.is_floating_point()  # Such as the 8-bit formats, which have no arithmetic.
        count = int((found.float() != expected.float() if raw else found != expected).sum())
        return f"differs in {count:,} of {found.numel():,} elements" if count else None
    unequal = (found != expected) & ~(found.isnan() & expected.isnan())
    if not unequal.any():
        return None
    if found.dtype == torch.float32 and found.is_cuda and not same_kernels:
        tolerance = _TF32  # Convolutions use it by default.
    gap = float(
        (found[unequal].double() - expected[unequal].double()).abs().nan_to_num(torch.inf, torch.inf).max()
    )
    # What is masked out is hugely negative, which says nothing of the scale of the rest.
    magnitudes = expected.abs().nan_to_num(0, 0, 0)
    masked = (magnitudes > torch.finfo(found.dtype).max / 2) | (~unequal & (magnitudes > _HUGE))
    scale = float(magnitudes.masked_fill(masked, 0).max())
    return f"differs by up to {gap:.3g}" if gap > tolerance * scale else None
