"""Exports use ONNX's own ops, and no more transposes than they must."""

import numpy as np
import pytest

import regraft as rg
from regraft import ops
from support.compare import assert_close, declare
from support.onnx_export import assert_export_agrees, op_counts, run, saved
from support.onnx_models import load, one_node

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("float32")


def exported_ops(function, x, opset):
    graph = rg.Graph()
    y = function(*declare(graph, [x]), lambda *shape: graph.variable(f"w{len(graph.weights)}", 1 + abs(normal(*shape))))
    return dict(op_counts(assert_export_agrees(graph, {"x0": x}, [y], opset, 1e-4)))


def average(x):
    return ops.mean(x, -1, keepdims=True)


def centred(x):
    return x - average(x)


def deviation(x):
    return ops.sqrt(average(x * x) + 1e-3)


def batch_norm(x, new):
    slope = new(3, 1) * (1 / ops.sqrt(new(3, 1) + 1e-3))
    return x * slope + (new(3, 1) - new(3, 1) * slope)


FORMULAS = [
    ("Gelu", lambda x, new: 0.5 * x * (1 + ops.erf(x / 2**0.5))),
    ("Gelu", lambda x, new: x * ops.erfc(-x * 0.5**0.5) / 2),
    ("Gelu", lambda x, new: x * (0.5 * (1 + ops.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))))),
    ("LayerNormalization", lambda x, new: centred(x) / deviation(centred(x)) * new(4) + new(4)),
    ("LayerNormalization", lambda x, new: centred(x) / ops.sqrt(average(x * x) - average(x) ** 2 + 1e-3)),
    ("RMSNormalization", lambda x, new: x * (1 / deviation(x)) * new(4)),
    ("BatchNormalization", batch_norm),
    ("LeakyRelu", lambda x, new: ops.where(x > 0, x, 0.2 * x)),
    ("LeakyRelu", lambda x, new: ops.maximum(0.2 * x, x)),
    ("Elu", lambda x, new: ops.where(x < 0, 1.5 * ops.expm1(ops.minimum(x, 0)), x)),
    ("HardSigmoid", lambda x, new: ops.clip(x / 6 + 0.5, 0, 1)),
    ("Softmax", lambda x, new: ops.softmax(x, 1)),
    ("Conv", lambda x, new: ops.conv(x, new(2, 3, 2)) + new(2, 1)),
]


@pytest.mark.parametrize(("op", "function"), FORMULAS)
def test_a_formula_becomes_one_op(op, function):
    assert exported_ops(function, normal(2, 3, 4), 23) == {op: 1}


NEAR_MISSES = [
    lambda x, new: 0.5 * x * (1 + ops.erf(x / 1.5)),
    lambda x, new: 0.6 * x * (1 + ops.erf(x / 2**0.5)),
    lambda x, new: 0.5 * ops.sin(x) * (1 + ops.erf(x / 2**0.5)),
    lambda x, new: centred(x) / deviation(x),
    lambda x, new: (x - ops.mean(x, 1, keepdims=True)) / deviation(centred(x)),
    lambda x, new: centred(x) / deviation(centred(x)) * new(3, 1) + new(3, 3),
    lambda x, new: (centred(x) / deviation(centred(x)) + new(3)) * new(3),
    lambda x, new: (x - new(3)) / ops.sqrt(new(3, 1) + 1e-3),
    lambda x, new: (x - new(3)) / ops.sqrt(new(3) + 1e-3),
    lambda x, new: ops.maximum(1.2 * x, x),
    lambda x, new: ops.where(x > 0, 0.2 * x, x),
    lambda x, new: ops.conv(x, new(3, 3, 1)) + new(3),
    lambda x, new: (y := ops.conv(x, new(3, 3, 1))) * (y + new(3, 1)),
]


@pytest.mark.parametrize("function", NEAR_MISSES)
def test_what_only_resembles_a_formula_keeps_its_meaning(function):
    assert "Gelu" not in exported_ops(function, normal(3, 3, 3), 23)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrent_layer_stays_one_op(op, gates):
    model, feeds = one_node(op, [normal(5, 2, 3), normal(1, gates * 4, 3), normal(1, gates * 4, 4)], hidden_size=4)
    graph = load(model).lower()
    counts = op_counts(assert_export_agrees(graph, feeds, graph.outputs.values(), 9))
    assert (counts[op], counts["Loop"]) == (1, 0)


def test_a_scan_needs_no_sequences():
    counts = exported_ops(lambda x, new: ops.scan(lambda h, row: (h * row,) * 2, new(4), x)[1], normal(3, 4), 9)
    assert counts["Loop"] == 1
    assert set(counts) <= {"Loop", "Gather", "Mul", "Identity", "Less", "Add", "Where"}


def from_tensorflow(tmp_path, function, shape, opset):
    """The model that a function of one image becomes, once it has been checked against TensorFlow."""
    import tensorflow as tf

    concrete = tf.function(function).get_concrete_function(tf.TensorSpec(shape, name="x"))
    (tmp_path / "frozen.pb").write_bytes(concrete.graph.as_graph_def().SerializeToString())
    graph = rg.load(tmp_path / "frozen.pb")
    model = saved(graph, inputs={"x": graph["x"]}, outputs={"y": graph[concrete.outputs[0].name]}, opset=opset)
    x = normal(*[size or 8 for size in shape])
    assert_close(run(model, {"x": x})[0], concrete(x).numpy(), 1e-4)
    return model


@pytest.mark.parametrize("shape", [(2, 8, 8, 4), (None, None, None, 4)])
def test_a_tensorflow_network_is_transposed_only_at_its_ends(tmp_path, shape):
    import tensorflow as tf

    def network(x):
        for _ in range(2):
            y = tf.nn.bias_add(tf.nn.conv2d(x, normal(3, 3, 4, 4) / 6, 1, "SAME"), normal(4))
            x = tf.nn.leaky_relu(x + 0.2 * y, 0.2)
        small = tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])[:, 1:-1, 1:-1], 2, 2, "SAME")
        small = tf.nn.depthwise_conv2d(small, normal(3, 3, 4, 1), [1, 1, 1, 1], "SAME")
        gate = tf.nn.conv2d(tf.reduce_mean(small, [1, 2], keepdims=True), normal(1, 1, 4, 4), 1, "VALID")
        large = tf.image.resize(small * tf.sigmoid(gate), tf.shape(x)[1:3])
        return tf.nn.conv2d(tf.concat([large, x], 3), normal(1, 1, 8, 2), 1, "VALID")

    counts = op_counts(from_tensorflow(tmp_path, network, shape, 12))
    assert (counts["Transpose"], counts["LeakyRelu"], counts["Resize"]) == (2, 2, 1)


def test_tensorflow_spells_out_what_onnx_has_an_op_for(tmp_path):
    import tensorflow as tf

    def block(x):
        x = tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), normal(6), normal(6), 1e-3)
        rows = tf.reshape(tf.nn.gelu(x), [1, -1, 6, 1])
        ones = tf.ones(tf.shape(rows)[1])
        rows = tf.compat.v1.nn.fused_batch_norm(rows, ones, tf.zeros_like(ones), data_format="NCHW")[0]
        return tf.nn.gelu(tf.reshape(rows, tf.shape(x)) * normal(6) + normal(6), approximate=True)

    assert op_counts(from_tensorflow(tmp_path, block, (None, 5, 6), 20)) == {"LayerNormalization": 2, "Gelu": 2}
