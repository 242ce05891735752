"""How the twins are deterministic: each token is computed alone.

On a CPU, rounding depends on the shape of a product, on where a value falls in a vector, and on alignment.
"""

from collections.abc import Iterator

from torch import Tensor


def each_token(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """A row of each, in memory of its own."""
    for index in range(len(tensors[0])):
        yield [it[index : index + 1].clone() for it in tensors]
