import pytest
import torch
from support.kernels import FLOAT32_TARGETS, both_forms

from graphsafe.kernels.plan import FROM_DEVICE, Column


@pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)
def test_triton_matches_the_twin(device, dtype):
    rows = torch.zeros(4, len(Column), dtype=torch.int32)
    rows[:, : Column.TOP_K] = torch.tensor(
        [[2, FROM_DEVICE, 0, 1, 1, 4], [3, 0, 1, 300, 0, 400], [1, 7, 301, 2, 1, 8], [0, 0, 303, 0, 0, 0]]
    )
    staged = torch.arange(100, 700, dtype=torch.int32)
    staged[0] = FROM_DEVICE
    lengths, last_tokens = torch.tensor([[0, 99, 20, 99], [0, 51, 52, 53]], dtype=torch.int32)
    (found, after), (expected, _) = both_forms("expand_plan", device, rows, staged, lengths, last_tokens)
    assert [vector.tolist() for vector in found] == [vector.tolist() for vector in expected]
    ids, positions, slots, spans, row_starts, last = (vector.tolist() for vector in found)
    assert (ids[:2], positions[:3], spans[301:303]) == ([52, 101], [20, 0, 1], [8, 9])
    assert (row_starts, last[:3]) == ([0, 1, 301, 303, 303], [0, 300, 302])
    assert not any(ids[303:] + positions[303:] + slots[303:])
    assert after[2].tolist() == [0, 9, 21, 300]
