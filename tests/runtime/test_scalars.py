"""Numbers that are declared as data, and keys that never repeat."""

import math

import pytest
import torch
from support.graphs import assert_same, blamed, replays

from graphsafe import HazardError, eager, graphed


def rows(x, t):
    table = x.clone()
    table[t] = 5
    table[t - 1].mul_(2)
    row = table[t]
    table += 1
    table[..., t] += row[0].clone()
    return table, row, table[None, :, t]


shown = eager(lambda x, t: x + len(str(t)) * (type(t) is float))

FLOATS = {
    "scaling": lambda x, t: x * t + (1 - t) * x - t / 3,
    "in place": lambda x, t: (x * 1).mul_(t**2).add_(-t),
    "integers": lambda x, t: (x * 10).long() * t,
    "tensor": lambda x, t: (
        x + torch.tensor([t, 1, 2 * t, 3], device=x.device) * torch.as_tensor(t, device=x.device)
    ),
    "full": lambda x, t: (torch.full((2,), t, device=x.device), torch.full_like(x, fill_value=t)),
    "functions": lambda x, t: (torch.where(x > t, x, t), x.clamp(max=t), x.masked_fill(x > 0, t)),
    "type test": lambda x, t: x * t if isinstance(t, float) else x,
    "section": lambda x, t: shown(x, t * 2) * t,
}
INTEGERS = {
    "arithmetic": lambda x, t: x * (t // 2) + t % 3 + t / 7,
    "index": lambda x, t: x[t] * x[:, t].sum() + x[t - 4],
    "views": rows,
    "narrow types": lambda x, t: (
        (x * 99).short() / 2**15 + t,
        (x * 99).short() / ((t * 0 + 1) * 2**15),
        x.sum().byte() / (t * 0 + 256),
    ),
    "embedding": lambda x, t: torch.nn.functional.embedding(torch.full((2,), t, device=x.device), x),
}


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS])
def test_all_values_share_one_graph_and_give_the_same_bits(device, name):
    function, values = (
        (FLOATS[name], [0.1, 0.7, -3.3, 1e-3]) if name in FLOATS else (INTEGERS[name], [1, 3, 0, 2])
    )
    step = graphed(function, data="t", strict=True)
    for t in values:
        x = torch.randn(4, 4, device=device)
        assert_same(step(x, t), function(x, t))
    assert (step.stats().captures, replays(step)) == (1, 3)


def test_half_precision_keeps_its_type_and_the_numbers_precision(device):
    step, x = graphed(lambda x, t: x * t, data=[1]), torch.randn(999, device=device).bfloat16()
    for t in (0.1234, 1.3019, 3.3):
        assert_same(step(x, t=t), x * t)
        assert not torch.equal(x * t, x * torch.tensor([t], device=device).bfloat16())


READS = {
    "branch": lambda x, t: x if t > 1 else -x,
    "math": lambda x, t: x * math.cos(t),
    "range": lambda x, t: sum((x for _ in range(t)), x),
    "table": lambda x, t: x * {0: 5, 1: 6, 2: 7, 3: 8}[t] * len(f"{t:03d}"),
    "result": lambda x, t: (x, {"next": [t + 1]}),
    "constructor": lambda x, t: x * torch.LongTensor([t]).to(x.device),
    "power": lambda x, t: x * 2**-t,
    "size": lambda x, t: torch.cat(
        [x.new_zeros(t), x.repeat(t), torch.nn.functional.pad(x, (0, t)), x.repeat_interleave(t)]
    ),
    "start": lambda x, t: x.repeat(2).narrow(0, t, 1),
    "methods": lambda x, t: x * t.bit_length() * divmod(t, 2)[1] * (1 << t),
}


@pytest.mark.parametrize("name", READS)
def test_python_that_needs_the_value_falls_back(device, name):
    step, x = graphed(READS[name], data="t"), torch.ones(2, device=device)
    for t in range(4):
        assert_same(step(x, t), READS[name](x, t))
    assert (blamed(step)[0], replays(step)) == ("H1", 0)


def test_a_key_that_never_repeats_is_named_and_no_longer_observed(device):
    observed = graphed(lambda x, options: x + torch._C._len_torch_dispatch_stack() + 0 * options["noise"])
    x = torch.zeros(1, device=device)
    results = [observed(x, {"steps": 3, "noise": value / 7}).item() for value in range(60)]
    assert (sum(results), observed.stats().captures) == (16, 0)
    assert "`options['noise']` is different in every call" in observed.explain()
    assert "data=" in observed.explain()


def test_values_that_do_come_again_get_their_graphs(device):
    step, x = graphed(lambda x, t: x * t), torch.ones(1, device=device)
    for _ in range(4):
        assert [step(x, t).item() for t in range(50)] == list(range(50))
    assert (step.stats().graphs, step.stats().fallbacks) == (50, ())


def test_a_shape_that_never_repeats_is_named(device):
    step, strict = graphed(lambda kv: kv + 1), graphed(lambda kv: kv + 1, strict=True)
    for length in range(1, 100):
        step(torch.ones(length, device=device))
    assert "the shape of `kv` is different in every call" in step.explain()
    with pytest.raises(HazardError, match="the shape of `kv`"):
        for length in range(1, 300):
            strict(torch.ones(length, device=device))
