"""Models that are quantised dynamically, or in their weights alone."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch.nn import functional as F

from support import assert_close
from support.onnx_models import (
    assert_gradients_match_differences,
    assert_matches_onnxruntime,
    load,
    one_node,
    parse,
)
from support.onnx_oracle import normal
from support.quantization import fake_quantize

SCALED = "\n floats = Cast<to=1>(sums) \n both = Mul(scale, step) \n y = Mul(floats, both)"


def attention(x, w):
    return F.scaled_dot_product_attention(*(x @ w).chunk(3, -1))


@pytest.mark.parametrize(
    ("nodes", "shape", "oracle"),
    [
        ("sums = MatMulInteger(q, w, zero)" + SCALED, (300, 6), torch.matmul),
        ("sums = ConvInteger(q, w, zero)" + SCALED, (4, 3, 2), F.conv1d),
        ("y = com.microsoft.MatMulIntegerToFloat(q, w, scale, step, zero)", (300, 6), torch.matmul),
        ("y = com.microsoft.DynamicQuantizeMatMul(x, w, step)", (300, 6), torch.matmul),
        ('y = com.microsoft.QAttention<num_heads=1>(q, w, bias, scale, step, "", zero)', (300, 6), attention),
    ],
    ids=["MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QAttention"],
)
def test_a_gradient_passes_straight_through_dynamic_quantisation(nodes, shape, oracle, rng):
    levels, step, x = rng.integers(0, 9, shape).astype("uint8"), np.float32(0.01), normal(rng, 2, 3, 300)
    text = f"g (float[2, 3, 300] x) => (float[?, ?, ?] y) {{ q, scale, zero = DynamicQuantizeLinear(x) \n {nodes} }}"
    model = parse(text, w=levels, step=step, bias=np.zeros(6, "f4"))
    assert_matches_onnxruntime(model, {"x": x}, 1e-4)

    leaf = torch.tensor(x, requires_grad=True)
    y = oracle(fake_quantize(leaf), torch.tensor(levels * step))
    seed = normal(rng, *y.shape)
    graph = load(model)
    actual = graph.run(graph.gradients("y", "x", graph.constant(seed))[0], {"x": x})
    assert_close(actual, torch.autograd.grad(y, leaf, torch.tensor(seed))[0].numpy(), 1e-4)


def test_the_biases_of_fused_products_are_weights_and_their_scales_are_not(rng):
    text = """g (float[2, 3] x) => (float[2, 3] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        h = com.microsoft.MatMulIntegerToFloat(q, w, scale, steps, zero, "", first)
        y = com.microsoft.DynamicQuantizeMatMul(h, w, steps, "", second)
    }"""
    floats = {name: normal(rng, 3) for name in ["steps", "first", "second"]}
    assert list(load(parse(text, w=np.ones((3, 3), "int8"), **floats)).weights) == ["first", "second"]


def test_attention_with_a_mask_and_a_cache(rng):
    levels = rng.integers(0, 256, (2, 2, 8)).astype("uint8"), rng.integers(-60, 60, (8, 24)).astype("int8")
    scales = np.float32(0.01), rng.uniform(0.01, 0.02, 24).astype("f4")
    mask = np.int32([[1, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
    arrays = [*levels, normal(rng, 24), *scales, mask, np.uint8(120), np.zeros(24, "int8"), normal(rng, 2, 2, 2, 3, 4)]
    model, feeds = one_node("com.microsoft.QAttention", arrays, outputs=2, num_heads=2, unidirectional=1)
    assert_matches_onnxruntime(model, feeds, 1e-4)


def test_embeddings(rng):
    tables = [rng.integers(0, 256, shape).astype("uint8") for shape in [(5, 8), (6, 8), (2, 8), 8, 8]]
    ids, mask = np.int32([[1, 4, 2], [0, 3, 3]]), np.int32([[1, 1, 0], [1, 1, 1]])
    scales, zero_points = rng.uniform(0.01, 0.02, 5).astype("f4"), rng.integers(99, 150, 5).astype("uint8")
    arrays = [ids, ids % 2, *tables, mask, *scales, *zero_points]
    assert_matches_onnxruntime(*one_node("com.microsoft.QEmbedLayerNormalization", arrays, outputs=2), 1e-4)


@pytest.mark.parametrize("kind", [0, 1])
def test_weights_of_4_bit_floats(kind, rng):
    arrays = [normal(rng, 2, 21), rng.integers(0, 256, 53).astype("uint8"), normal(rng, 7)]
    settings = {"K": 21, "N": 5, "block_size": 16, "quant_type": kind}
    model, feeds = one_node("com.microsoft.MatMulBnb4", arrays, **settings)
    assert_matches_onnxruntime(model, feeds)
    assert_gradients_match_differences(model, feeds, order=1)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [("UINT8", 4), ("UINT8", 8), ("INT4", 4), ("UINT4", 4)])
def test_a_table_in_blocks(dtype, bits, has_zero_points, rng):
    low, high = {"UINT8": (0, 256), "INT4": (-8, 8), "UINT4": (0, 16)}[dtype]

    def stored(name, width):
        shape = (5, width * bits // 8 if dtype == "UINT8" else width)
        return helper.make_tensor(name, getattr(TensorProto, dtype), shape, rng.integers(low, high, shape).ravel())

    operands = "table, ids, scales, zeros" if has_zero_points else "table, ids, scales"
    node = f"com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>({operands})"
    model = parse(f"g (int64[2, 3] ids) => (float[2, 3, 32] y) {{ y = {node} }}", 21, scales=normal(rng, 5, 2))
    model.graph.initializer.extend([stored("table", 32), stored("zeros", 2)])
    assert_matches_onnxruntime(model, {"ids": rng.integers(-5, 5, (2, 3))})


FAKE = "q = QuantizeLinear(x, step) \n r = DequantizeLinear(q, step)"


def test_a_gradient_passes_straight_through_to_a_constant_that_a_branch_reads():
    branches = f"then_branch = a () => (float[] r) {{ {FAKE} }}, else_branch = b () => (float[] r) {{ r = Neg(x) }}"
    text = f"g (bool c) => (float[] y) {{ y = If<{branches}>(c) }}"
    graph = load(parse(text, x=np.float32(0.33), step=np.float32(0.1)))
    assert_close(graph.run(graph.gradients("y", "x")[0], {"c": True}), np.float32(1))


def test_levels_have_no_derivative_and_asking_for_one_stops_no_other():
    graph = load(parse(f"g (float x) => (float r) {{ {FAKE} }}", step=np.float32(0.1)))
    slope, *absent = *graph.gradients("r", ["x", "q"]), graph.jacobian("r", "q"), *graph.jvp("r", "q", "q")
    assert absent == [None] * 3
    assert_close(graph.run(slope, {"x": 0.33}), np.float32(1))
