"""From logits to the logprobs that a request asks for."""

import torch
from torch import Tensor
from torch.nn import functional

_ALIGNED = 16


def rank(logits: Tensor, targets: Tensor, width: int, deterministic: bool) -> tuple[Tensor, Tensor]:
    """Logprobs (the target's, then the best) and integers (the target's rank, then the best tokens)."""
    size = logits.shape[1]
    if deterministic and size % _ALIGNED:  # torch sums a row in an order that depends on its address.
        logits = functional.pad(logits, (0, -size % _ALIGNED), value=-torch.inf)
    scores = logits.log_softmax(1)[:, :size]
    best = (_without_ties(scores) if deterministic else scores).topk(min(width, size)).indices
    logprobs = scores.gather(1, torch.cat([targets[:, None], best], 1))
    return logprobs, torch.cat([(scores > logprobs[:, :1]).sum(1, keepdim=True) + 1, best], 1)


def _without_ties(logprobs: Tensor) -> Tensor:
    """Integers in the same order, with the lower token first: how `topk` breaks ties depends on the shape."""
    tokens = torch.arange(logprobs.shape[1], device=logprobs.device)
    return torch.add(-tokens, logprobs.abs().view(torch.int32), alpha=-(1 << 32))
