import math

import pytest
import torch
from support.kernels import FLOAT32_TARGETS, TARGETS, assert_near, both_forms

from graphsafe.kernels.loops import BETWEEN, EXITED
from graphsafe.kernels.plan import FROM_DEVICE, Column
from graphsafe.layers.random_start import random_start


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def make_rows(*depths):
    rows = torch.full((len(depths), len(Column)), 7, dtype=torch.int32)
    rows[:, Column.SLOT], rows[:, Column.DEPTH] = torch.arange(len(depths)) + 1, integers(*depths)
    return rows


@pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)
def test_rows_that_are_not_ready_become_padding(device, dtype):
    rows, progress = make_rows(FROM_DEVICE, FROM_DEVICE, 2), integers(0, BETWEEN, 1, EXITED)
    expected = rows.clone()
    expected[1, [Column.SLOT, Column.START, Column.SAMPLES, Column.AHEAD, Column.DEPTH]] = 0
    for ready, after in both_forms("keep_ready", device, rows, progress, BETWEEN, BETWEEN, 0):
        assert torch.equal(ready.cpu(), expected)
        assert after[1].tolist() == [0, 0, 1, EXITED]


@pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)
def test_tokens_are_located(device, dtype):
    by_token = integers(0, 1, 1, 0), integers(1, 2, 2, 0), integers(20, 15, 16, 0)
    table = integers([0, 0], [9, 4], [3, 8])
    for found, _ in both_forms(
        "locate", device, make_rows(FROM_DEVICE, 2), *by_token, table, integers(5, 3, 1), 16
    ):
        assert [it.tolist() for it in found] == [[68, 63, 128, 0], [3, 2, 2, 0]]


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize("gated", [True, False])
def test_a_token_exits_once_it_has_settled_and_may(device, dtype, gated):
    """Hazards of 0.3 add up to 0.51 in the second loop. Without a gate, each state changes by a tenth."""
    passed, missed = (0.5, 0.52) if gated else (0.12, 0.08)
    rules = [
        (1, 4, passed),
        (1, 4, missed),
        (3, 4, passed),
        (1, 2, missed),
        (1, 4, math.nan),
        *[(1, 4, passed)] * 2,
    ]
    rules = torch.tensor([(0, 0, 0, 0), *((*it, 0.7) for it in rules)])
    rows, width = make_rows(*[FROM_DEVICE] * 5, 1, 1), 40
    stream = torch.randn(7, width, dtype=dtype)
    latents, exits = torch.cat([0.9 * stream, stream], 1), torch.full((8, 3), 3, dtype=torch.int32)
    exits[7, 2] = 0
    bias = torch.tensor([math.log(3 / 7)], dtype=dtype)
    head = (
        (torch.randn(width, dtype=dtype), 0.1, stream[:1] * 1e-4, bias) if gated else (None, 0.0, None, None)
    )
    order, ones = torch.arange(7, dtype=torch.int32), torch.ones(8, dtype=torch.int32)
    by_token = order, order + 1, ones[:7] * 2, order.long(), ones[:7]
    results = both_forms("close_loop", device, stream, *head, latents, rows, *by_token, exits, ones, rules)
    for _, after in results:
        assert after[-2].tolist() == [1, EXITED - 1, 2, 2, EXITED - 1, 2, 1, 1]
        assert after[-3][:, 2].tolist() == [3, 1, 3, 3, 1, 3, 3, 0]
        assert (after[5].cpu() != latents).any(1).tolist() == [True] * 6 + [False]
    assert_near(results[0][1][5], results[1][1][5], dtype)


def test_the_random_start_is_a_truncated_normal_of_seed_and_position(device):
    def draw(seed, *positions):
        return random_start(
            torch.full((len(positions),), seed, device=device), integers(*positions).to(device), 5280
        )

    values = draw(1, *range(40)).cpu()
    reference = torch.nn.init.trunc_normal_(torch.empty(values.numel()), a=-3, b=3)
    quantiles = torch.tensor([0.001, 0.05, 0.3, 0.5, 0.8, 0.99])
    assert (values.flatten().quantile(quantiles) - reference.quantile(quantiles)).abs().max() < 0.06
    assert 2.99 < values.abs().max() <= 3
    assert torch.equal(draw(1, 7, 3).cpu(), values[[7, 3]])
    others = torch.cat([values, *(draw(seed, 0, 1).cpu() for seed in (0, 2, 1 + 2**32, -1))])
    assert (others.corrcoef() - torch.eye(len(others))).abs().max() < 0.07
