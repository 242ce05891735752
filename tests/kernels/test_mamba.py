from itertools import accumulate

import pytest
import torch
from support.kernels import TARGETS, assert_near, both_forms, take_the_smallest_launches
from torch.nn import functional

from graphsafe.kernels.mamba import recur


def make_step(rows, dtype, heads, width, size, groups, taps, *, bias=True, gated=True, limits=(0, torch.inf)):
    """`rows` is (earlier tokens, new tokens). Two padding rows follow, and what no token wrote is NaN."""
    channels, owners = heads * width + 2 * groups * size, (torch.randperm(len(rows) + 2) + 1).tolist()
    history = torch.full((len(owners) + 1, taps, channels), torch.nan, dtype=dtype)
    state = torch.full((len(history), heads, width, size), torch.nan)
    for slot, (earlier, _) in zip(owners, rows, strict=False):
        for position in range(max(0, earlier - taps + 1), earlier):
            history[slot, position % taps].normal_()
        if earlier:
            state[slot].normal_()
    slots = [slot for slot, (_, new) in zip(owners, rows, strict=False) for _ in range(new)] + [0, 0]
    positions = [at for earlier, new in rows for at in range(earlier, earlier + new)] + [0, 0]
    starts = [0, *accumulate([new for _, new in rows] + [0, 0])]
    return [
        torch.randn(len(slots), heads * width + channels + heads, dtype=dtype),
        history,
        state,
        *(torch.tensor(values, dtype=torch.int32) for values in (slots, positions, starts)),
        torch.randn(taps, channels, dtype=dtype) / 2,
        torch.randn(channels, dtype=dtype) / 2 if bias else None,
        torch.linspace(-7, 1, heads),
        torch.randn(heads),
        torch.randn(heads),
        "silu",
        *map(float, limits),
        gated,
        torch.float32,
        all(new == 1 for _, new in rows),
        False,
        False,
        None,
    ]


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize(
    "rows",
    [[(0, 1), (1, 1), (2, 1), (3, 1), (70, 1)], [(0, 1), (9, 1), (0, 2), (1, 17), (0, 64), (6, 129)]],
    ids=["one token each, the first with no state", "mixed"],
)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 64, 128, 1, 4), {}),
        ((6, 20, 24, 3, 3), {"bias": False, "gated": False, "limits": (0.01, 0.5)}),
        ((1, 128, 256, 1, 1), {}),
    ],
)
def test_triton_matches_the_twin(device, dtype, rows, shape, options):
    (found, after), (expected, expected_after) = both_forms(
        "recur", device, *make_step(rows, dtype, *shape, **options)
    )
    assert_near(found, expected, dtype)
    assert not found[-2:].any()
    for kept, expected_kept in zip(after[1:3], expected_after[1:3], strict=True):
        if shape[4] > 1 or kept.ndim == 4:  # With one tap, nothing reads the ring.
            assert torch.equal(kept.isnan().cpu(), expected_kept.isnan())
            assert_near(kept.nan_to_num(), expected_kept.nan_to_num(), dtype)


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
def test_the_smallest_launch_matches_the_twin(monkeypatch, device, dtype):
    passed = take_the_smallest_launches(monkeypatch, "recur")
    step = make_step([(0, 20), (9, 3)], dtype, 2 if device == "cpu" else 64, 32, 16, 1, 4)
    (found, after), (expected, expected_after) = both_forms("recur", device, *step)
    assert_near(found, expected, dtype)
    assert_near(after[2].nan_to_num(), expected_after[2].nan_to_num(), dtype)
    assert min(passed) > 0


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
def test_the_scan_by_tokens_matches_the_twin(device, dtype):
    step = make_step([(0, 1), (9, 1), (0, 11)], dtype, 2, 20, 24, 2, 3)
    (found, after), (expected, expected_after) = both_forms("recur", device, *step[:-3], True, False, None)
    assert_near(found, expected, dtype)
    assert_near(after[2].nan_to_num(), expected_after[2].nan_to_num(), dtype)


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
def test_a_tentative_step_changes_nothing_until_some_of_it_is_kept(device, dtype):
    step = make_step([(9, 5), (2, 5), (30, 3)], dtype, 2, 16, 16, 1, 4)
    (found, after), (expected, _) = both_forms("recur", device, *step[:-2], True, None)
    assert_near(found, expected, dtype)
    assert all(torch.equal(after[at].cpu().nan_to_num(), step[at].nan_to_num()) for at in (1, 2))
    kept = torch.tensor([1, 5, 2, 0, 0], dtype=torch.int32)
    (_, after), _ = both_forms("recur", device, *step[:-1], kept)
    tokens, starts = [0, 5, 6, 7, 8, 9, 10, 11], torch.tensor([0, 1, 6, 8])
    recur(step[0][tokens], *step[1:3], step[3][tokens], step[4][tokens], starts, *step[6:])
    for at in (1, 2):
        assert_near(after[at].nan_to_num(), step[at].float().nan_to_num(), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [2, 48], ids=["cut finely", "filling the device"])
@pytest.mark.parametrize("size", [16, 64, 128, 256, 512])
@pytest.mark.parametrize("width", [32, 64, 128])
def test_every_tiling_on_the_gpu(heads, width, size):
    for rows in ([(0, 1), (5, 1)], [(0, 200), (5, 1)]):
        step = make_step(rows, torch.bfloat16, heads, width, size, 1, 4, gated=size != 64)
        step[-5] = torch.bfloat16 if width == 64 else torch.float32
        (found, after), (expected, expected_after) = both_forms("recur", "cuda", *step)
        assert_near(found, expected.float(), torch.bfloat16)
        assert_near(after[2].nan_to_num(), expected_after[2].nan_to_num(), torch.bfloat16)


def test_the_twin_is_the_recurrence_however_it_is_chunked():
    step = make_step([(0, 150)], torch.float32, 4, 8, 16, 2, 4)
    projected, _, _, slots, _, _, taps, tap_bias, step_bias, log_rate, skip = step[:11]
    gate, inputs, steps = projected[:150].double().split([32, 96, 4], 1)
    mixed = functional.conv1d(inputs.T, taps.T[:, None].double(), tap_bias.double(), padding=3, groups=96)
    x, b, c = functional.silu(mixed.T[:150]).split(32, 1)
    x, b, c = x.view(-1, 4, 8), *(it.view(-1, 2, 16).repeat_interleave(2, 1) for it in (b, c))
    state, expected = 0, []
    for at, size in enumerate(functional.softplus(steps + step_bias)[:, :, None, None]):
        state = (
            state * (-log_rate.exp()[:, None, None] * size).exp() + size * x[at, :, :, None] * b[at, :, None]
        )
        expected.append((state @ c[at, :, :, None])[..., 0] + skip[:, None] * x[at])
    found = [
        recur(
            projected[start:end],
            *step[1:3],
            slots[start:end],
            step[4][start:end],
            torch.tensor([0, end - start]),
            *step[6:],
        )
        for start, end in ((0, 1), (1, 3), (3, 4), (4, 149), (149, 150))
    ]
    assert_near(torch.cat(found), torch.stack(expected).flatten(1) * functional.silu(gate), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [[(5, 1)], [(5, 70)]], ids=["decode", "mixed"])
def test_a_slot_past_two_to_the_31_elements(rows):
    near = [
        it.cuda() if torch.is_tensor(it) else it for it in make_step(rows, torch.bfloat16, 2, 64, 128, 1, 4)
    ]
    skipped = 2**31 // near[2][0].numel()
    kept = [it.new_empty(skipped + len(it), *it.shape[1:]) for it in near[1:3]]
    for huge, small in zip(kept, near[1:3], strict=True):
        huge[skipped:] = small
    assert torch.equal(recur(near[0], *kept, near[3] + skipped * (near[3] > 0), *near[4:]), recur(*near))
    assert torch.equal(kept[1][skipped:].nan_to_num(), near[2].nan_to_num())
