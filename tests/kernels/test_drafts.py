import pytest
import torch
from support.kernels import FLOAT32_TARGETS, both_forms

from graphsafe.kernels import drafts  # noqa: F401 - It registers the operators.
from graphsafe.kernels.plan import FROM_DEVICE, NO_TOKEN, Column

pytestmark = pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)


def make_rows(*rows):
    table = torch.zeros(len(rows), len(Column), dtype=torch.int32)
    table[:, : Column.AHEAD] = torch.tensor(rows)
    return table


@pytest.mark.parametrize(
    ("tokens", "shortest", "expected"),
    [
        pytest.param([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], 1, [3, 4, 5], id="the longest match"),
        pytest.param([2, 3, 4, 5, 2, 6, 7, 8, 2], 1, [6, 7, 8], id="the latest"),
        pytest.param([9, 1, 2, 1, 2], 1, [1, 2, 1], id="a short period"),
        pytest.param([2, 3, 4, 5, 2], 2, [2, 2, 2], id="too short a match"),
        pytest.param([7], 1, [7, 7, 7], id="nothing before"),
        pytest.param([5, 6, 1, 2, 3, *[0] * 5000, 5, 6], 1, [1, 2, 3], id="far back"),
    ],
)
def test_drafts_are_what_followed_an_earlier_match(device, dtype, tokens, shortest, expected):
    history = torch.tensor([[0] * (len(tokens) + 4), *[[*tokens, -7, -7, -7, -7]] * 2], dtype=torch.int32)
    last = len(tokens) - 1
    rows = make_rows([1, FROM_DEVICE, 0, 4, 1], [2, last, 4, 2, 1], [0, 0, 6, 0, 0])
    lengths = torch.tensor([0, last, 0], dtype=torch.int32)
    for _, after in both_forms("look_up", device, rows, lengths, history, shortest, 4):
        assert after[2][1:].tolist() == [[*tokens, *expected, -7], [*tokens, expected[0], -7, -7, -7]]


def test_drafts_stand_up_to_the_first_that_was_not_chosen(device, dtype):
    rows = make_rows([1, 0, 0, 4, 1], [2, 0, 4, 3, 1], [3, 0, 7, 2, 1], [4, 0, 9, 1, 0], [0, 0, 10, 0, 0])
    rows[1, Column.ADJUSTED] = 1
    chosen = torch.tensor([5, 6, 7, 8, 5, 5, 3, 4, 4, NO_TOKEN, NO_TOKEN], dtype=torch.int32)
    positions = torch.tensor([1, 2, 3, 4, 2, 3, 4, 1, 2, 3, 0], dtype=torch.int32)
    history = torch.ones(5, 6, dtype=torch.int32)
    history[1, 2:5], history[2, 3:5] = torch.tensor([5, 9, 7]), 5
    lengths, occurrences = torch.zeros(5, dtype=torch.int32), torch.zeros(5, 10, dtype=torch.int32)
    for (tokens, kept), after in both_forms(
        "accept",
        device,
        chosen,
        rows,
        positions,
        torch.zeros_like(occurrences[0]),
        lengths,
        history,
        occurrences,
    ):
        assert tokens.tolist() == [5, 6, NO_TOKEN, NO_TOKEN, 5, 5, 3, 4, *[NO_TOKEN] * 3]
        assert (kept.tolist(), after[4].tolist()) == ([2, 3, 1, 1, 0], [0, 3, 5, 2, 4])
        assert after[5][range(1, 5), after[4][1:]].tolist() == [6, 3, 4, 1]
        assert after[6].nonzero().tolist() == [[2, 3], [2, 5]]
        assert after[6][2, [3, 5]].tolist() == [2, 4]


def test_no_draft_stands_past_a_fence(device, dtype):
    rows = make_rows(*([slot, 0, 4 * slot - 4, 4, 1] for slot in (1, 2, 3)))
    history = torch.tensor([[0] * 5, [1, 2, 7, 3, 4], [7, 1, 2, 3, 4], [1, 2, 3, 4, 7]], dtype=torch.int32)
    chosen, positions = history[1:, 1:].flatten(), torch.arange(4, dtype=torch.int32).repeat(3)
    fences, lengths = (torch.arange(8) == 7).int(), torch.zeros(4, dtype=torch.int32)
    arguments = chosen, rows, positions, fences, lengths, history, torch.zeros(4, 8, dtype=torch.int32)
    for (_, kept), _ in both_forms("accept", device, *arguments):
        assert kept.tolist() == [2, 1, 4]
