import pytest
import torch
from support.kernels import FLOAT32_TARGETS, both_forms

from graphsafe.kernels.plan import FROM_DEVICE, Column


@pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)
@pytest.mark.parametrize("advance", [True, False])
def test_triton_matches_the_twin(device, dtype, advance):
    rows = torch.zeros(4, len(Column), dtype=torch.int32)
    rows[:, : Column.SAMPLES] = torch.tensor(
        [[2, FROM_DEVICE, 0, 1], [3, 0, 1, 300], [1, 4, 301, 2], [0, 0, 303, 0]]
    )
    rows[:, Column.PROMPT_LENGTH], rows[2, Column.AHEAD] = torch.tensor([4, 400, 8, 0]), 3
    staged = torch.arange(100, 700, dtype=torch.int32)
    staged[0] = FROM_DEVICE
    lengths, history = torch.tensor([0, 99, 20, 99]).int(), torch.arange(44, 56).int().view(4, 3)
    (found, after), (expected, _) = both_forms("expand_plan", device, rows, staged, lengths, history, advance)
    assert [vector.tolist() for vector in found] == [vector.tolist() for vector in expected]
    ids, positions, slots, spans, owners, row_starts, last = (vector.tolist() for vector in found)
    assert (ids[:2], positions[:3], spans[301:303]) == ([52, 101], [20, 0, 1], [8, 9])
    assert (row_starts, last[:3]) == ([0, 1, 301, 303, 303], [0, 300, 302])
    assert not any(ids[303:] + positions[303:] + slots[303:] + owners[303:])
    assert owners[:303] == [0, *[1] * 300, 2, 2]
    assert after[2].tolist() == ([0, 9, 21, 300] if advance else lengths.tolist())
