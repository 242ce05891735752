from functools import partial

import pytest
import torch
from support.kernels import INTERPRETED_HALF, TARGETS, assert_near, both_forms, take_the_smallest_launches

from graphsafe.kernels import norms  # noqa: F401 - It registers an operator.
from graphsafe.kernels.linear import project, times


@pytest.mark.parametrize(("device", "dtype"), [*TARGETS, INTERPRETED_HALF])
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 17, 130])
@pytest.mark.parametrize(
    ("outputs", "inputs", "activation", "features"),
    [
        (64, 96, "none", ""),
        (37, 600, "none", "bias norm"),
        (37, 600, "none", "bias accumulate"),
        (64, 96, "none", "accumulate"),
        (1030, 96, "silu", "gated norm"),
        (37, 96, "gelu_tanh", "gated bias"),
        (37, 96, "gelu", "bias"),
        (37, 96, "relu", ""),
        (3, 18_944, "silu", "gated norm"),
    ],
)
def test_triton_matches_the_twin(device, dtype, rows, outputs, inputs, activation, features):
    if device == "cpu" and (rows, dtype) not in ((2, torch.float32), (5, torch.float16), (17, torch.float32)):
        pytest.skip("the interpreter is slow, and these three reach every kernel")
    weight = torch.randn(outputs * (2 if "gated" in features else 1), inputs, dtype=dtype) * inputs**-0.5
    bias = torch.randn(len(weight), dtype=dtype) if "bias" in features else None
    gain = torch.randn(inputs, dtype=dtype) if "norm" in features else None
    accumulate = "accumulate" in features
    out = torch.randn(rows, outputs, dtype=dtype) * (1 if accumulate else float("nan"))
    x = torch.randn(rows, inputs, dtype=dtype)
    (_, found), (_, expected) = both_forms(
        "project", device, out, x, weight, bias, gain, 0.1, activation, accumulate, False
    )
    assert_near(found[0], expected[0], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("outputs", "inputs", "features"),
    [
        (1030, 1000, "gated norm bias"),
        (1030, 200, "norm"),
        (4608, 2048, "norm"),
        (4608, 2048, "gated norm float16"),
        (1024, 3072, "accumulate bias"),
        (2048, 5008, "accumulate"),
        (16384, 2048, "gated norm"),
    ],
)
def test_deterministic_rows_have_the_same_bits_in_every_tiling(outputs, inputs, features):
    dtype, gated = torch.float16 if "float16" in features else torch.bfloat16, "gated" in features
    normal = partial(torch.randn, device="cuda", dtype=dtype)
    x, weight = normal(2048, inputs), normal(outputs, inputs) * inputs**-0.5
    bias = normal(outputs) if "bias" in features else None
    gain = normal(inputs) if "norm" in features else None
    residual, epilogue = normal(2048, outputs // (1 + gated)).float(), "silu" if gated else "none"

    def product(rows, deterministic=True):
        out = residual[-rows:].clone()
        project(out, x[-rows:], weight, bias, gain, 0.1, epilogue, "accumulate" in features, deterministic)
        return out

    whole = product(2048)
    assert_near(whole, product(2048, False).cpu(), dtype)
    assert [it for it in (1, 2, 4, 7, 16, 40, 130, 400) if not torch.equal(product(it), whole[-it:])] == []
    assert not torch.equal(product(1, False), product(2048, False)[-1:])


@pytest.mark.parametrize(("device", "dtype"), [INTERPRETED_HALF, TARGETS[-1]])
@pytest.mark.parametrize("rows", [3, 40])
def test_the_smallest_launch_gives_the_same_product(monkeypatch, device, dtype, rows):
    x, weight, gain = (torch.randn(*size, 512, dtype=dtype) for size in ([rows], [74], []))
    step = x.new_empty(rows, 37), x, weight / 22, None, gain, 0.1, "silu", False, True
    (_, usual), _ = both_forms("project", device, *step)
    passed = take_the_smallest_launches(monkeypatch, "project")
    (_, found), (_, expected) = both_forms("project", device, *step)
    assert_near(found[0], expected[0], dtype)
    assert device == "cpu" or torch.equal(found[0], usual[0])  # The interpreter adds in numpy's order.
    assert min(passed) > 0


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize("norm_sum", [False, True])
def test_the_norm_after_a_branch_matches_its_twin(device, dtype, norm_sum):
    stream, branch = torch.randn(2, 3, 200, dtype=dtype)
    gains = torch.randn(2, 200, dtype=dtype)
    found, expected = both_forms("add_and_norm", device, stream, 3 * branch, *gains, 0.1, norm_sum)
    assert_near(found[0], expected[0], dtype)
    assert_near(found[1][0], expected[1][0], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 5])
def test_logits_are_not_rounded_to_the_weights_dtype(rows):
    x, weight = (torch.randn(size, 128, device="cuda", dtype=torch.bfloat16) for size in (rows, 263))
    out = torch.empty(rows, 263, device="cuda")
    project(out, x, weight, None, None, 0.0, "none", False, False)
    assert_near(out, (x.float() @ weight.float().T).cpu(), torch.float32)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_host_product_of_one_row_leaves_onednn_as_it_was(monkeypatch, enabled):
    x, weight, during, mv = torch.randn(1, 96).bfloat16(), torch.randn(70, 96).bfloat16(), [], torch.mv
    monkeypatch.setattr(torch, "mv", lambda *it: during.append(torch.backends.mkldnn.enabled) or mv(*it))
    with torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
        torch.testing.assert_close(times(x, weight), (x.float() @ weight.float().T).bfloat16())
        assert (during, torch.backends.mkldnn.enabled) == ([False], enabled)
