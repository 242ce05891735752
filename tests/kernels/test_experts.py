import pytest
import torch
from support.kernels import FLOAT32_TARGETS, TARGETS, assert_near, both_forms
from support.process import run_code
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from graphsafe.kernels.experts import NO_EXPERT, route, unpack_mxfp4

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter warns of NaN.


def both_routes(device, logits, slots, top_k, renormalize=True):
    loads = torch.zeros(logits.shape[1], dtype=torch.int64)
    return both_forms(
        "route", device, logits, torch.tensor(slots, dtype=torch.int32), loads, top_k, renormalize
    )


@pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)
@pytest.mark.parametrize(
    ("count", "top_k", "renormalize"), [(128, 8, True), (12, 3, False), (5, 5, True), (1, 1, True)]
)
def test_routing_matches_the_twin(device, dtype, count, top_k, renormalize):
    logits = torch.randn(6, count) * 3
    logits[1], logits[2], logits[4] = logits[1].round(), -logits[2].abs(), torch.nan
    (found, after), (expected, expected_after) = both_routes(
        device, logits, [1, 1, 2, 3, 0, 0], top_k, renormalize
    )
    assert torch.equal(found[0].cpu(), expected[0])
    assert (expected[0][4:] == NO_EXPERT).all()
    assert_near(found[1], expected[1], dtype)
    assert torch.equal(after[2].cpu(), expected_after[2])
    assert after[2].sum() == 4 * top_k


@pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)
def test_logits_that_are_not_finite_still_choose_experts_that_exist(device, dtype):
    logits = torch.tensor([torch.nan, -torch.inf, torch.inf])[:, None].repeat(1, 12)
    for (experts, shares), _ in both_routes(device, logits, [1, 2, 3], 3):
        assert experts.tolist() == [[0, 1, 2]] * 3
        assert shares.isnan().all()


def test_mxfp4_unpacks_as_in_transformers():
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 4, 4, 16)
    scales = torch.arange(100, 148, 3, dtype=torch.uint8).view(1, 4, 4)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert torch.equal(unpack_mxfp4(blocks.flatten(2), scales).float(), expected)


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize(
    ("tokens", "padding"),
    [(1, 0), (1, 1), (9, 3), (90, 6)],
    ids=["one", "few", "some", "many, on few experts"],
)
@pytest.mark.parametrize(
    ("hidden", "inner", "top_k", "activation", "features"),
    [(72, 40, 3, "silu", ""), (40, 1100, 2, "clamped", "bias"), (96, 1056, 2, "clamped", "bias packed")],
)
def test_triton_matches_the_twin(device, dtype, tokens, padding, hidden, inner, top_k, activation, features):
    count = {1: 48, 9: 12, 90: 6}[tokens]
    if tokens > 1:
        inner = min(inner, 96)
    check_mix(device, dtype, tokens, padding, count, hidden, inner, top_k, activation, features)


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize("features", ["bias", "bias packed"])
def test_a_tile_for_each_pair_matches_the_twin(device, dtype, features):
    check_mix(device, dtype, 1, 1, 48, 96, 160, 2, "clamped", features, deterministic=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 12, 40, 80, 300])
@pytest.mark.parametrize(("hidden", "inner", "features"), [(1536, 512, ""), (1056, 1056, "bias packed")])
def test_every_tiling_on_the_gpu(dtype, tokens, hidden, inner, features):
    check_mix("cuda", dtype, tokens, 0, 12, hidden, inner, 4, "clamped" if features else "silu", features)


@pytest.mark.parametrize("guarded", [True, False])
def test_unpacked_weights_outlast_the_product_that_reads_them(guarded):
    """Whether the race strikes depends on timing, so this reads the code that is compiled for SM90."""
    pytest.importorskip("triton")
    code = """
        import sys, torch, triton
        from support.compile_kernels import compile_instead_of_running, frees_registers_early
        from graphsafe.kernels.gpu import expert_groups, experts

        kernels = compile_instead_of_running(90)
        if sys.argv[1] == "False":
            expert_groups.finished = triton.language.core.builtin(lambda y, start, _semantic=None: y)
        stream, routing = torch.empty(1, 512).bfloat16(), (torch.empty(1, 2).int(), torch.empty(1, 2))
        up = torch.empty(4, 1024, 256).byte(), torch.empty(4, 1024, 16).byte(), None
        down = torch.empty(4, 512, 256).byte(), torch.empty(4, 512, 16).byte(), None
        experts.mix_experts(stream, *routing, stream[0], *up, *down, 0.01, "silu", 0.0, 0.0, True, True)
        print(sum(map(frees_registers_early, kernels.values())))
    """
    run = run_code(code, guarded, env={"TRITON_INTERPRET": "0"})
    assert run.stdout.split() == ["0" if guarded else "2"], run.stderr


def check_mix(
    device, dtype, tokens, padding, count, hidden, inner, top_k, activation, features, deterministic=False
):
    def matrices(outputs, inputs):
        bias = torch.randn(count, outputs, dtype=dtype) if "bias" in features else None
        if "packed" not in features:
            return torch.randn(count, outputs, inputs, dtype=dtype) * inputs**-0.5, None, bias
        scales = torch.randint(120, 124, (count, outputs, inputs // 32), dtype=torch.uint8)
        return torch.randint(256, (count, outputs, inputs // 2), dtype=torch.uint8), scales, bias

    logits = torch.randn(tokens + padding, count) + torch.linspace(3, -3, count)
    slots = (torch.arange(len(logits)) < tokens).int()
    routing = route(logits, slots, torch.zeros(count, dtype=torch.int64), top_k, True)
    stream = torch.randn(len(logits), hidden, dtype=dtype) / 8
    stream[tokens:] = torch.nan
    gain, weights = torch.randn(hidden, dtype=dtype), (*matrices(2 * inner, hidden), *matrices(hidden, inner))
    accumulate = features != "bias"
    (_, found), (_, expected) = both_forms(
        "mix_experts",
        device,
        stream,
        *routing,
        gain,
        *weights,
        0.01,
        activation,
        1.7,
        1.5,
        accumulate,
        deterministic,
    )
    written = tokens if accumulate else len(stream)
    assert_near(found[0][:written], expected[0][:written], dtype)
    assert not torch.allclose(expected[0][:tokens], stream[:tokens].float(), atol=0.1)
