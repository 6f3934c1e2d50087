"""Extreme values and mismatched sizes, on which regraft must agree with onnxruntime or refuse as it does."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import regraft as rg
import regraft.backend
from support import assert_close
from support.models import load_onnx
from support.onnx_export import run

RNG = np.random.default_rng(0)
f16, f32, i16, i32, i64 = np.float16, np.float32, np.int16, np.int32, np.int64
MHA, GQA = "com.microsoft.MultiHeadAttention", "com.microsoft.GroupQueryAttention"


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


def single_node(op, arrays, outputs=1, **attributes):
    domain, _, op = op.rpartition(".")
    feeds = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays) if array is not None}
    names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
    node = helper.make_node(op, names, [f"y{i}" for i in range(outputs)], domain=domain, **attributes)
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), None) for k, x in feeds.items()
    ]
    graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def cached(steps, lengths, *more, **attributes):
    parts = [normal(2, steps, 32), normal(2, steps, 16), normal(2, steps, 16), normal(2, 1, 6, 16), normal(2, 1, 6, 16)]
    arrays = [*parts, i32(lengths) - 1, i32(max(lengths)), *more]
    return single_node(GQA, arrays, 3, num_heads=2, kv_num_heads=1, **attributes)


def causal(queries, keys, *past):
    arrays = [normal(1, queries, 8), normal(1, keys, 8), normal(1, keys, 8), None, None, None, *past]
    return single_node(MHA, arrays, 3 if past else 1, num_heads=2, unidirectional=1)


CORNERS = [
    *(single_node("Range", [f32(0), f32(1), f32(1 / count)]) for count in (41, 47, 55)),
    single_node("Range", [i32(2**31 - 1), i32(-(2**31)), i32(-(2**30))]),
    single_node("Range", [i16(-30_000), i16(30_000), i16(7000)]),
    single_node("Pow", [f32([-1, -1]), i64([2**24 + 1, 2**24])]),
    single_node("Pow", [f32([1e30]), np.float64([1 + 5e-8])]),
    single_node("Pow", [f16([2e4]), f32([1.0004])]),
    single_node("Clip", [f32([-np.inf, np.inf]), None, f32(1)]),
    single_node("Clip", [np.float64([-np.inf, np.inf])]),
    causal(1, 3),
    causal(3, 5),
    causal(4, 2),
    causal(2, 3, normal(1, 2, 2, 4), normal(1, 2, 2, 4)),
    cached(1, [2, 5]),
    cached(3, [3, 3], normal(9, 8), normal(9, 8), i64([[2, 3, 4], [2, 3, 4]]), do_rotary=1),
    cached(3, [3, 2], local_window_size=0),
]


@pytest.mark.parametrize(("model", "feeds"), CORNERS, ids=[model.graph.node[0].op_type for model, _ in CORNERS])
def test_corners(model, feeds):
    for actual, expected in zip(regraft.backend.run_model(model, feeds), run(model, feeds), strict=True):
        assert_close(actual, expected, 1e-6 if model.graph.node[0].op_type == "Pow" else None)


MISMATCHES = [
    single_node("Attention", [normal(2, 2, 3, 4), normal(1, 2, 3, 4), normal(1, 2, 3, 4)]),
    single_node("Attention", [normal(1, 2, 3, 4), normal(1, 2, 3, 4), normal(1, 2, 3, 4), normal(2, 1, 3, 3)]),
    single_node(MHA, [normal(1, 3, 8), normal(2, 3, 8), normal(2, 3, 8)], num_heads=2),
    single_node("RotaryEmbedding", [normal(1, 2, 3, 4), normal(9, 2), normal(9, 2), i64([[0, 1, 2]] * 2)]),
    single_node("LayerNormalization", [normal(1, 4), normal(2, 4)], axis=0),
    single_node("InstanceNormalization", [normal(2, 1, 4), normal(3), normal(3)]),
    single_node("ReverseSequence", [normal(3, 2), i64([2])]),
    single_node("GatherND", [normal(2, 3), i64([[1]])], batch_dims=1),
    single_node("NonMaxSuppression", [normal(2, 3, 4), normal(1, 1, 3), i64([2])]),
    single_node("AffineGrid", [normal(1, 2, 3), i64([2, 1, 2, 2])]),
]


@pytest.mark.parametrize(("model", "feeds"), MISMATCHES, ids=[model.graph.node[0].op_type for model, _ in MISMATCHES])
def test_sizes_that_the_op_does_not_broadcast(model, feeds):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(model, feeds)
    with pytest.raises(rg.InvalidError, match="must agree"):
        regraft.backend.run_model(model, feeds)


def test_relu6_passes_no_gradient_at_its_bounds():
    graph = load_onnx("g (float[4] x) => (float[4] y) <float low = {0}, float high = {6}> { y = Clip(x, low, high) }")
    x = torch.tensor([0.0, 1, 6, 7], requires_grad=True)
    torch.nn.functional.relu6(x).sum().backward()
    assert_close(graph.run(graph.gradients("y", "x")[0], {"x": x.detach().numpy()}), x.grad.numpy())
