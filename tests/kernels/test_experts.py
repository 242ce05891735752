import json

import pytest
import torch
from support.kernels import (
    FLOAT32_TARGETS,
    INTERPRETED_HALF,
    TARGETS,
    assert_near,
    both_forms,
    take_the_smallest_launches,
)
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


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
@pytest.mark.parametrize("features", ["bias", "bias packed"])
def test_the_smallest_launch_matches_the_twin(monkeypatch, device, dtype, features):
    passed = take_the_smallest_launches(monkeypatch, "mix_experts")
    check_mix(device, dtype, 30, 2, 3, 64, 32, 2, "clamped", features)
    assert min(passed) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 12, 40, 80, 300])
@pytest.mark.parametrize(("hidden", "inner", "features"), [(1536, 512, ""), (1056, 1056, "bias packed")])
def test_every_tiling_on_the_gpu(dtype, tokens, hidden, inner, features):
    check_mix("cuda", dtype, tokens, 0, 12, hidden, inner, 4, "clamped" if features else "silu", features)


@pytest.mark.parametrize(("device", "dtype"), [INTERPRETED_HALF])
def test_the_tile_for_many_pairs_matches_the_twin(device, dtype):
    check_mix(device, dtype, 50, 2, 3, 160, 96, 2, "clamped", "bias packed")


@pytest.mark.parametrize(("device", "dtype"), TARGETS)
def test_tiles_unpack_every_byte_at_every_scale_exactly(device, dtype):
    triton = pytest.importorskip("triton")
    import triton.language as tl

    from graphsafe.kernels.gpu.expert_weights import unpack

    @triton.jit
    def unpack_row(out, words, scales, unpack: tl.constexpr):
        row = tl.program_id(0)
        parts = tl.load(words + tl.arange(0, 64)), tl.load(scales + row * 16 + tl.arange(0, 16))
        tile = unpack(parts[0][None, :], parts[1][None, :], out.dtype.element_ty)
        tl.store(out + row * 512 + tl.arange(0, 512)[None, :], tile)

    packed = torch.arange(256, dtype=torch.uint8)
    scales = torch.arange(255, dtype=torch.uint8)[:, None].repeat(1, 16)  # 255 stands for NaN.
    out = torch.empty(255, 512, dtype=dtype, device=device)
    unpack_row[(255,)](out, packed.view(torch.int32).to(device), scales.to(device), unpack)
    assert torch.equal(out.cpu(), unpack_mxfp4(packed.expand(255, -1), scales).to(dtype))


def compiled_products(capability, width, tokens, preparation=""):
    """What the code shows of each product of packed experts, for each number of tokens."""
    pytest.importorskip("triton")
    code = f"""
        import json, re, torch, triton
        from support.compile_kernels import compile_instead_of_running, frees_registers_early
        from graphsafe.kernels.gpu import expert_groups, experts, tilings

        kernels, width, found = compile_instead_of_running({capability}), {width}, []
        {preparation}
        up = torch.empty(4, 2 * width, width // 2).byte(), torch.empty(4, 2 * width, width // 32).byte(), None
        down = up[0][:, :width], up[1][:, :width], None
        for tokens in {tokens}:
            stream = torch.empty(tokens, width).bfloat16()
            routing = torch.empty(tokens, 2).int(), torch.empty(tokens, 2)
            experts.mix_experts(stream, *routing, stream[0], *up, *down, 0.01, "silu", 0.0, 0.0, True, True)
            found += [it for it in kernels.values() if it.name == "multiply_groups"]
            kernels.clear()
        orders = {{order for it in found for order in re.findall("kWidth = .", it.asm["ttgir"])}}
        print(json.dumps({{"races": sum(map(frees_registers_early, found)), "orders": len(orders)}}))
    """
    run = run_code(code, env={"TRITON_INTERPRET": "0"})
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_unpacked_weights_outlast_the_product_that_reads_them():
    """Whether the race strikes depends on timing, so this reads the compiled code."""
    assert compiled_products(90, 512, [1, 128]) == {"races": 0, "orders": 1}
    unguarded = "expert_groups.finished = triton.language.core.builtin(lambda y, start, _semantic=None: y)"
    assert compiled_products(90, 512, [1], unguarded)["races"] == 2


def test_before_sm90_narrow_experts_add_in_one_order_in_every_tile():
    assert compiled_products(86, 128, [1, 64])["orders"] == 1
    unguarded = "experts.expert_tile = lambda pairs, *_: tilings.Tile(16, 64, 64 if pairs > 2 else 128, 4, 3)"
    assert compiled_products(86, 128, [1, 64], unguarded)["orders"] == 2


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
