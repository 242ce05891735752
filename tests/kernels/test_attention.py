from itertools import accumulate

import pytest
import torch
from support.kernels import TARGETS, assert_near, both_forms, take_the_smallest_launches

from graphsafe.kernels.attention import attend

PAGE = 16


def make_step(
    rows, dtype, heads, kv_heads, width, *, rope=True, norms=False, sinks=False, window=0, padding=2
):
    """`rows` is (cached tokens, new tokens). The pages are shuffled, and what is not cached is NaN."""
    most_pages = max(cached + new for cached, new in rows) // PAGE + 1
    pages = torch.randperm(len(rows) * most_pages).view(len(rows), -1) + 1
    table = torch.cat([torch.zeros_like(pages[:1]), pages]).int()
    plane = torch.full((2, pages.numel() + 1, PAGE, kv_heads, width), float("nan"), dtype=dtype)
    for own, (cached, _) in zip(pages, rows, strict=True):
        at = torch.arange(cached)
        plane[:, own[at // PAGE], at % PAGE] = torch.randn(2, cached, kv_heads, width, dtype=dtype)
    slots = [slot for slot, (_, new) in enumerate(rows, 1) for _ in range(new)] + [0] * padding
    positions = [at for cached, new in rows for at in range(cached, cached + new)] + [0] * padding
    starts = [0, *accumulate([new for _, new in rows] + [0] * padding)]
    qkv = torch.randn(len(slots), (heads + 2 * kv_heads) * width, dtype=dtype)
    angles = torch.randn(len(slots), width // 2)
    turns = torch.stack([angles.cos(), angles.sin()], -1) if rope else None
    gains = [1 + torch.randn(width, dtype=dtype) / 4 if norms else None for _ in range(2)]
    vectors = (torch.tensor(values, dtype=torch.int32) for values in (slots, positions, starts))
    decode = all(cached and new == 1 for cached, new in rows)
    return [
        qkv,
        plane,
        table,
        *vectors,
        turns,
        *gains,
        torch.randn(heads) * 3 if sinks else None,
        torch.zeros(512, dtype=torch.int32),
        0.01,
        window,
        decode,
        longest
        if all(cached for cached, _ in rows) and (longest := max(new for _, new in rows)) <= 16
        else 0,
        None,
        None,
        len(rows) > 1,
        False,
    ]


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize(
    "rows",
    [
        [(700, 1)],
        [(1, 1), (63, 1), (64, 1), (65, 1), (150, 1)],
        [(0, 1), (33, 1), (0, 70), (90, 45)],
        [(1, 5), (62, 4), (330, 1), (200, 5)],
    ],
    ids=["one long decode", "decodes", "mixed", "drafts"],
)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 1, 64), {}),
        ((4, 2, 128), {"norms": True}),
        ((2, 2, 80), {"rope": False}),
        ((7, 1, 24), {"window": 100, "norms": True}),
        ((6, 2, 64), {"sinks": True, "window": 300}),
        ((2, 1, 256), {"window": 5}),
    ],
)
def test_triton_matches_the_twin(device, dtype, rows, shape, options):
    step = make_step(rows, dtype, *shape, **options, padding=0 if len(rows) == 1 else 2)
    check_forms(device, dtype, rows, step)


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize("rows", [[(150, 1), (9, 1)], [(0, 20), (70, 3)], [(140, 4), (5, 2)]])
@pytest.mark.parametrize("deterministic", [False, True])
def test_tokens_that_exited_are_read_where_they_left(device, dtype, rows, deterministic):
    step = make_step(rows, dtype, 2, 2, 96)
    plane, table, slots, positions = step[1:5]
    step[1] = torch.stack([plane, plane * 2, -plane], 1)
    exits = torch.randint(3, (len(table), table.shape[1] * PAGE), dtype=torch.int32)
    exits[slots, positions] = 2
    step[-4:-2] = torch.tensor([0, 2, 1], dtype=torch.int32)[slots], exits
    step[-1] = deterministic
    found = check_forms(device, dtype, rows, step)
    assert (attend(*step[:-3], exits.fill_(2), *step[-2:]) - found.cpu())[:-2].abs().max() > 0.1


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
def test_one_row_of_drafts_is_split_among_programs(device, dtype):
    for cached in (3, 64, 700):
        check_forms(device, dtype, [(cached, 5)], make_step([(cached, 5)], dtype, 4, 1, 64, padding=0))


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize("rows", [[(1, 1)], [(200, 1)], [(1100, 1)]])
def test_a_program_for_each_head_matches_the_twin(device, dtype, rows):
    step = make_step(rows, dtype, 4, 2, 48, norms=True, sinks=True, padding=0)
    check_forms(device, dtype, rows, [*step[:-2], True, False])


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize("options", [{}, {"sinks": True, "window": 100}])
@pytest.mark.parametrize(
    "rows", [[(1030, 1)], [(5, 1), (540, 1)], [(510, 4)], [(0, 1), (0, 40), (500, 30)]], ids=str
)
def test_attention_in_order_matches_the_twin(device, dtype, rows, options):
    step = make_step(rows, dtype, 3, 1, 24, **options, padding=len(rows) - 1)
    check_forms(device, dtype, rows, [*step[:-1], True])


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize(
    ("rows", "deterministic"),
    [([(300, 1), (9, 1)], False), ([(70, 9), (3, 2)], False), ([(0, 25), (40, 3)], False), ([(70, 9)], True)],
    ids=["decodes", "drafts", "mixed", "drafts in order"],
)
def test_the_smallest_launch_matches_the_twin(monkeypatch, device, dtype, rows, deterministic):
    passed = take_the_smallest_launches(monkeypatch, "attend")
    step = make_step(rows, dtype, 6, 2, 32, norms=True, sinks=True)
    check_forms(device, dtype, rows, [*step[:-2], False, deterministic])
    assert min(passed) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [[(700, 9), (3, 2)], [(0, 90), (600, 40)]], ids=["drafts", "mixed"])
@pytest.mark.parametrize("shape", [(32, 4, 128), (8, 4, 256)])
def test_the_smallest_launch_in_order_has_the_same_bits(monkeypatch, rows, shape):
    step = [it.cuda() if torch.is_tensor(it) else it for it in make_step(rows, torch.float16, *shape)]
    usual, passed = attend(*step[:-1], True), take_the_smallest_launches(monkeypatch, "attend")
    assert torch.equal(attend(*step[:-1], True)[:-2], usual[:-2])
    assert min(passed) > 0


def check_forms(device, dtype, rows, step):
    (found, after), (expected, expected_after) = both_forms("attend", device, *step)
    live = sum(new for _, new in rows)
    assert_near(found[:live], expected[:live], dtype)
    assert found.isfinite().all()
    cache, expected_cache = after[1][..., 1:, :, :, :].cpu(), expected_after[1][..., 1:, :, :, :]
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert_near(cache.nan_to_num(), expected_cache.nan_to_num(), dtype)
    assert not after[10].any()
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [[(200, 1), (5, 1)], [(30, 50), (0, 3)]], ids=["decode", "mixed"])
def test_offsets_past_two_to_the_31(rows):
    near = [it.cuda() if torch.is_tensor(it) else it for it in make_step(rows, torch.bfloat16, 16, 8, 128)]
    small = near[1]
    skipped = 2**31 // small[0, 0].numel() + 5
    huge = small.new_empty(2, skipped + small.shape[1], *small.shape[2:])
    huge[:, skipped:] = small
    assert huge[0, :skipped].numel() > 2**31
    far = [near[0], huge, near[2] + skipped, *near[3:]]
    assert torch.equal(attend(*far), attend(*near))
    assert torch.equal(huge[:, skipped + 1 :].nan_to_num(), small[:, 1:].nan_to_num())
