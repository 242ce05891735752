"""How the twins are deterministic: each token is computed alone.

On a CPU, rounding depends on the shape of a product, on where a value falls in a vector, and on alignment.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def each_token(first: Tensor, *others: Tensor | None) -> Iterator[list[Any]]:
    """A row of each, in memory of its own, for as many as the first has. None stays None."""
    for index in range(len(first)):
        yield [None if it is None else it[index : index + 1].clone() for it in (first, *others)]


def elementwise(function: Callable[[Tensor], Tensor], x: Tensor, deterministic: bool) -> Tensor:
    """For a function that is not exactly rounded: a CPU's threads may part in the middle of a token."""
    return torch.cat([function(it) for (it,) in each_token(x)]) if deterministic and x.is_cpu else function(x)
