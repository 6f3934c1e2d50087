"""`rewrite` finds a formula however a file spells it, and nothing else."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from regraft import ops
from support import assert_close, tflite
from support.onnx_export import op_counts, run, saved
from support.onnx_models import parse
from support.onnx_oracle import normal

RNG = np.random.default_rng(0)
X, W, B = normal(RNG, 3, 4), normal(RNG, 4, 4), normal(RNG, 4)
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root": 2**0.5, "inverse_root": 0.5**0.5, "tiny": 1e-5}
NUMBERS |= {"zero": 0, "six": 6, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}


def model_of(body, opset=20):
    constants = {name: np.array(value, "float32") for name, value in NUMBERS.items() if name in body}
    arrays = {"w": W, "b": B, "last": np.array([-1])}
    return parse(f"g (float[n, 4] x) => (float[n, 4] y) {{ {body} }}", opset, **arrays, **constants)


def rms_norm(x, gain):
    return x / ops.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain


def layer_norm(x, gain, shift):
    return ops.layer_norm(x, (x.shape[-1],), gain, shift, 1e-5)


ERF_GELU = "d = Div(x, root) e = Erf(d) s = Add(e, one) p = Mul(x, s) y = Mul(p, half)"
SPELLINGS = [
    (lambda x: x * ops.sigmoid(x), "s = Sigmoid(x) y = Mul(s, x)"),
    (lambda x: x * ops.sigmoid(x), "p = Mul(x, b) i = Identity(p) s = Sigmoid(i) y = Mul(p, s)"),
    (lambda x: ops.gelu(x), ERF_GELU),
    (lambda x: ops.gelu(x), "d = Mul(inverse_root, x) e = Erf(d) s = Add(one, e) h = Mul(x, half) y = Mul(s, h)"),
    (lambda x: 0.5 * x * (1 + ops.erf(x / 2**0.5)), "y = Gelu(x)"),
    (
        lambda x: ops.gelu(x, approximate=True),
        "p = Pow(x, three) c = Mul(cubic, p) a = Add(x, c) m = Mul(slope, a) t = Tanh(m) s = Add(one, t)"
        " h = Mul(half, x) y = Mul(h, s)",
    ),
    (lambda x, w, b: x @ w + b, "y = Gemm(x, w, b)"),
    (lambda x, w, b: x @ w + b, "y = Gemm<transB = 1>(x, w, b)"),
    (lambda x, w, b: x @ w + b, "p = MatMul(x, w) y = Add(b, p)"),
    (lambda x, w: x @ w, "y = Gemm<transB = 1>(x, w, b)"),
    (lambda x, w: x @ w.T, "y = Gemm<transB = 1>(x, w)"),
    (lambda x: ops.maximum(x, 0), "y = Relu(x)"),
    (lambda x: ops.clip(x, 0, 6), "r = Relu(x) y = Min(six, r)"),
    (lambda x: ops.softmax(x, -1), "y = Softmax<axis = 1>(x)"),
    (
        lambda x: x - x.mean(-1, keepdims=True),
        "m = ReduceMean<keepdims = 0>(x, last) u = Unsqueeze(m, last) y = Sub(x, u)",
    ),
    (lambda c, a, b: ops.where(c, a, b), "c = Less(x, one) y = Where(c, x, b)"),
    (
        rms_norm,
        "p = Pow(x, two) m = ReduceMean(p, last) s = Add(m, tiny) r = Sqrt(s) i = Reciprocal(r) n = Mul(x, i)"
        " y = Mul(b, n)",
    ),
    (
        layer_norm,
        "m = ReduceMean(x, last) c = Sub(x, m) p = Pow(c, two) v = ReduceMean(p, last) s = Add(v, tiny) r = Sqrt(s)"
        " n = Div(c, r) g = Mul(n, b) y = Add(g, b)",
    ),
    (layer_norm, "y = LayerNormalization(x, b, b)"),
]


@pytest.mark.parametrize(("pattern", "body"), SPELLINGS)
def test_a_formula_is_found_however_it_is_spelt(pattern, body):
    model = model_of(body)
    graph = rg.load(model)
    (before,) = graph.gradients("y", "x")
    slopes = graph.run(before, {"x": X})
    assert graph.rewrite(pattern, lambda *operands: pattern(*operands) + 1) == 1
    assert_close(run(saved(graph), {"x": X})[0], run(model, {"x": X})[0] + 1, 1e-5)
    assert_close(graph.run(before, {"x": X}), slopes, 1e-4)


@pytest.mark.parametrize(
    ("pattern", "body"),
    [
        (lambda x: x * ops.sigmoid(x), "n = Neg(x) s = Sigmoid(n) y = Mul(s, x)"),
        (lambda x: x * ops.sigmoid(x), "s = Sigmoid(x) y = Div(x, s)"),
        (lambda x: ops.gelu(x), ERF_GELU.replace("root", "two")),
        (lambda x: ops.gelu(x), 'y = Gelu<approximate = "tanh">(x)'),
        (lambda x, w, b: x @ w + b, "p = MatMul(x, w) y = Sub(p, b)"),
        (lambda x, w, b: x @ w + b, "y = Gemm<alpha = 2.0>(x, w, b)"),
        (lambda x: ops.softmax(x, -1), "y = Softmax<axis = 0>(x)"),
        (lambda x: x - x.mean(-1, keepdims=True), "m = ReduceMean(w, last) t = Transpose(m) y = Sub(x, t)"),
        (lambda x: x + 1e-6, "y = Add(x, tiny)"),
        (lambda x: x - ops.exp(x), "e = Exp(x) y = Sub(e, x)"),
        (lambda x: ops.tanh(x), "y = Mish(x)"),
        (lambda x: ops.relu(ops.exp(x)), "e = Exp(x) d = Dropout(e, half) y = Relu(d)"),
    ],
)
def test_what_only_looks_alike_is_left(pattern, body, unchanged):
    graph = rg.load(model_of(body))
    with unchanged(graph):
        assert graph.rewrite(pattern, lambda *operands: operands[0]) == 0


def test_a_row_is_not_taken_for_a_column():
    graph = rg.Graph()
    x = graph.input("x", (3, 3))
    graph.outputs["y"] = x - x.mean(-1)
    assert graph.rewrite(lambda x: x - x.mean(-1, keepdims=True), lambda x: x) == 0
    assert graph.rewrite(lambda x: x - x.mean(-1), lambda x: x) == 1


def test_nothing_is_matched_across_what_a_gradient_depends_on():
    graph = rg.Graph()
    x = graph.input("x", (2,))
    inner = ops.exp(x)
    graph.outputs["stopped"] = ops.log(ops.stop_gradient(ops.exp(x)))
    (graph.outputs["slope"],) = graph.gradients(ops.log(inner), inner)
    graph.outputs["overridden"] = ops.log(other := ops.exp(x))
    graph.override_gradient(other.node, "stop")
    assert graph.rewrite(lambda x: ops.log(ops.exp(x)), lambda x: x) == 0


def test_names_stay_and_what_others_read_does_too():
    graph = rg.load(model_of(ERF_GELU))
    graph.outputs["erf"] = graph["e"]
    assert graph.rewrite(lambda x: ops.gelu(x), ops.gelu) == 1
    assert graph["y"].name == "y"
    assert op_counts(saved(graph)) == {"Div": 1, "Erf": 1, "Gelu": 1}


def test_matches_do_not_overlap():
    graph = rg.load(model_of("a = Neg(x) c = Abs(a) d = Abs(c) e = Abs(d) f = Abs(e) y = Abs(f)"))
    assert graph.rewrite(lambda x: abs(abs(x)), lambda x: x * 2) == 2
    assert_close(graph.run("y", {"x": X}), abs(X) * 4)


def test_a_replacement_sees_weights_and_may_decline():
    graph = rg.load(model_of("p = MatMul(x, w) q = Transpose(w) r = Relu(q) y = MatMul(p, r)"))
    stored = set(graph.weights.values())
    assert graph.rewrite(lambda x, w: x @ w, lambda x, w: x @ (w.value * 2) if w in stored else None) == 1
    assert_close(graph.run("y", {"x": X}), X @ W * 2 @ np.maximum(W.T, 0), 1e-5)


def test_a_bad_pattern_or_replacement_changes_nothing(unchanged):
    graph = rg.load(model_of("a = Relu(x) y = Relu(a)"))
    calls = []

    def fails_later(x):
        calls.append(x)
        return x * {1: 2}[len(calls)]

    with unchanged(graph):
        with pytest.raises(KeyError):
            graph.rewrite(lambda x: ops.relu(x), fails_later)
        with pytest.raises(rg.InvalidError, match=r"pattern gives float32\[n, 4\] there, and the replacement"):
            graph.rewrite(lambda x: ops.relu(x), lambda x: x[:, :2])
        with pytest.raises(rg.InvalidError, match=r"cannot be built: AttributeError.*relux"):
            graph.rewrite(lambda x: ops.relux(x), lambda x: x)
        with pytest.raises(rg.InvalidError, match="does not use all its arguments"):
            graph.rewrite(lambda x, unused: ops.relu(x), lambda x, unused: x)
        with pytest.raises(rg.InvalidError, match="takes 1 tensors and the replacement 2"):
            graph.rewrite(lambda x: ops.relu(x), lambda x, y: x)


def dense(x, activation=tf.nn.relu):
    return activation(tf.nn.bias_add(tf.nn.silu(x) @ tf.constant(W), B))


def graph_in(format, tmp_path, function=dense, x=X):
    if format == "tflite":
        return rg.load(tflite.convert(lambda x: {"y": function(x)}, {"x": x}))
    with tf.Graph().as_default() as graph:
        tf.identity(function(tf.compat.v1.placeholder(tf.float32, x.shape, "x")), "y")
    return rg.load(graph.as_graph_def())


@pytest.mark.parametrize("format", ["graphdef", "tflite"])
def test_the_parts_of_a_fused_layer_are_found(format, tmp_path):
    graph = graph_in(format, tmp_path)
    assert graph.rewrite(lambda x: ops.relu(x), ops.tanh) == 1
    assert_close(graph.run("y", {"x": X}), dense(X, tf.tanh).numpy(), 1e-5)
    graph = graph_in(format, tmp_path)
    assert graph.rewrite(lambda x, w, b: x @ w + b, lambda x, w, b: -(x @ w + b)) == 1
    assert graph.rewrite(lambda x: x * ops.sigmoid(x), lambda x: x) == 1
    assert_close(graph.run("y", {"x": X}), np.maximum(-(X @ W + B), 0), 1e-5)


@pytest.mark.parametrize("approximate", [False, True])
def test_tensorflows_gelu_is_found(approximate, tmp_path):
    graph = graph_in("graphdef", tmp_path, lambda x: tf.nn.gelu(x, approximate))
    assert graph.rewrite(lambda x: ops.gelu(x, approximate=not approximate), ops.exp) == 0
    assert graph.rewrite(lambda x: ops.gelu(x, approximate=approximate), ops.exp) == 1
    assert_close(graph.run("y", {"x": X}), np.exp(X))


@pytest.mark.parametrize("format", ["graphdef", "tflite"])
def test_a_convolution_is_found_in_either_layout(format, tmp_path):
    x, kernel = normal(RNG, 1, 5, 5, 2), normal(RNG, 3, 3, 2, 4)

    def layer(x, activation=tf.nn.relu):
        return activation(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "VALID"), B))

    graph = graph_in(format, tmp_path, layer, x)

    def with_activation(activation):
        return lambda x, w, b: activation(ops.conv(x, w) + b.reshape(-1, 1, 1))

    assert graph.rewrite(with_activation(ops.relu), with_activation(ops.tanh)) == 1
    assert_close(graph.run("y", {"x": x}), layer(x, tf.tanh).numpy(), 1e-5)
