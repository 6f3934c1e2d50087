"""Ops on variables, gradients that a model forbids, and what TensorFlow refuses."""

import numpy as np
import pytest
import tensorflow as tf

import regraft as rg
from support import assert_close
from support.exports import assert_converts
from support.tf_cases import build_graph
from support.tf_cases.case import call, op, raw
from support.tf_models import building, load_graph_def

X = np.arange(6, dtype="float32").reshape(2, 3)


def load(case, tmp_path):
    graph_def, [(inputs, outputs)] = build_graph([case], dynamic=True)
    (tmp_path / "case.pb").write_bytes(graph_def.SerializeToString())
    return rg.load(tmp_path / "case.pb"), dict(zip(inputs, case.arrays)), outputs


def test_ops_on_a_variable(tmp_path):
    module = tf.Module()
    module.table = tf.Variable(X, name="table")

    @tf.function(input_signature=[tf.TensorSpec([None], "int32", "ids")])
    def serve(ids):
        handle = module.table.handle
        return {
            "rows": module.table.sparse_read(ids),
            "cells": module.table.gather_nd(tf.stack([ids, ids], 1)),
            "shape": raw("VariableShape", handle),
        }

    tf.saved_model.save(module, tmp_path, serve)
    ids = np.array([1, 1, 0], "int32")
    with tf.GradientTape() as tape:
        expected = serve(ids)
    model = rg.load(tmp_path)
    for name, value in model.run(model.outputs, {"ids": ids}).items():
        assert_close(value, expected[name])
    (gradient,) = model.run(model.gradients(["rows", "cells"], model.weights), {"ids": ids})
    assert_close(gradient, tf.convert_to_tensor(tape.gradient([expected["rows"], expected["cells"]], module.table)))


def test_prevent_gradient_gives_its_reason(tmp_path):
    model, feeds, outputs = load(op("PreventGradient", X, message="not here"), tmp_path)
    with pytest.raises(rg.Error, match=r"PreventGradient.*not here"):
        model.run(model.gradients(outputs, list(feeds)), feeds)


def ints(*values):
    return np.array(values, "int32")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (op("GatherV2", X, ints(-1), 0), "negative"),
        (op("GatherV2", X, ints(2), 0), "range"),
        (op("GatherNd", X, ints(0, 3)), "range"),
        (op("Slice", X, ints(1, 1), ints(1, 3)), "outside"),
        (op("Pad", X, ints([0, -1], [0, 0])), "negative"),
        (op("MirrorPad", X, ints([2, 0], [0, 0]), mode="REFLECT"), "mirror"),
        (op("SplitV", X, [1, 1], 1, num_split=2), "add up"),
        (op("Unpack", X, num=3), "size 3"),
        (op("BiasAdd", X, X[0, :1]), "channels"),
        (op("Select", np.ones([1], bool), X, X), "condition"),
        (op("AddN", [X, X[:1]]), "shape"),
        (op("Range", *ints(3, 0, 1).tolist()[:2], np.array(1, "int32")), "step"),
        (op("SegmentSum", X, ints(1, 0)), "sorted"),
        (op("UnsortedSegmentSum", X, ints(0, 2), 2), "segment id"),
        (op("InvertPermutation", ints(0, 0)), "permutation"),
        (op("SparseSoftmaxCrossEntropyWithLogits", X, ints(0, 3)), "range"),
        (op("MatrixInverse", np.ones([2, 2])), "invertible"),
        (op("CheckNumerics", X + np.inf, message="overflow"), "overflow"),
        (op("EnsureShape", X, shape=[3, None]), "shape"),
    ],
    ids=str,
)
def test_refuses_what_tensorflow_refuses(case, message, tmp_path):
    with pytest.raises(tf.errors.InvalidArgumentError):
        case.function(*map(tf.constant, case.arrays))
    model, feeds, outputs = load(case, tmp_path)
    with pytest.raises(rg.Error, match=rf"case\.pb: node .*{message}"):
        model.run(outputs, feeds)


@pytest.mark.parametrize(
    "case",
    [
        op("MaxPool", np.ones([1, 2, 2, 4], "float32"), ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID"),
        op("Cast", X, DstT="bfloat16", Truncate=True),
        call("complex", lambda x: tf.abs(tf.sigmoid(tf.complex(x, x))), X),
    ],
    ids=str,
)
def test_never_guesses(case, tmp_path):
    model, feeds, outputs = load(case, tmp_path)
    with pytest.raises(rg.Error, match=r"case\.pb: node .*not (supported|implemented)"):
        model.run(outputs, feeds)


def test_a_negative_base_gives_its_exponent_no_slope_in_forward_mode_either(tmp_path):
    base, exponent = np.float32([-2, 0, 3]), np.float32([3, 2, 2])
    graph, feeds, outputs = load(op("Pow", base, exponent), tmp_path)
    xs = [tf.constant(base), tf.constant(exponent)]
    with tf.GradientTape() as tape:
        tape.watch(xs)
        y = tf.pow(*xs)
    assert_close(graph.run(graph.jvp(outputs, list(feeds), [1.0, 1.0])[0], feeds), sum(tape.gradient(y, xs)))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: tf.raw_ops.BatchMatMul(x=a, y=b), [(2, 3, 3), (1, 3, 3)]),
        (lambda a, b: tf.einsum("bi,bi->b", a, b), [(2, 3), (1, 3)]),
        (lambda a, b: tf.raw_ops.Select(condition=True, x=a, y=b), [(1, 3), (2, 3)]),
        (tf.linalg.set_diag, [(2, 3, 3), (1, 3)]),
        (tf.linalg.cross, [(2, 3), (1, 3)]),
    ],
)
def test_batch_sizes_that_the_op_does_not_broadcast(function, shapes, tmp_path):
    case = call("mismatch", function, *(np.ones(shape, "float32") for shape in shapes))
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(*case.arrays)
    graph, feeds, outputs = load(case, tmp_path)
    with pytest.raises(rg.InvalidError, match="does not broadcast"):
        graph.run(outputs, feeds)


def test_a_bit_cast_keeps_every_bit_and_converts(rng, tmp_path):
    bits = np.append(rng.integers(-(2**31), 2**31, 2000), [0x7FC00123, -1, 1, -(2**31)]).astype("int32")
    with building() as session:
        floats = tf.bitcast(tf.compat.v1.placeholder("int32", [None], "bits"), "float32", "floats")
        tf.bitcast(floats[::-1], "int32", "back")
        graph = load_graph_def(session.graph.as_graph_def(), tmp_path)
    assert_close(graph.run("back", {"bits": bits}), bits[::-1])
    graph.outputs["floats"] = graph["floats"]
    normal = bits[np.abs(bits.view("float32")) > 1e-37]
    graph.set_batch_size(len(normal))
    assert_converts(graph, {"bits": normal}, {"floats": normal.view("float32"), "back": normal[::-1]}, tmp_path)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_ctc_loss_of_tensorflow_2(is_sparse, rng, tmp_path):
    labels, lengths, steps = np.int32([[1, 1, 2], [3, 0, 0]]), np.int32([3, 1]), np.int32([9, 5])

    def loss(x):
        given = tf.sparse.from_dense(labels) if is_sparse else labels
        return {"y": tf.nn.ctc_loss(given, x, lengths, steps, logits_time_major=False, blank_index=0)}

    module = tf.Module()
    module.loss = tf.function(loss, input_signature=[tf.TensorSpec([2, None, 4], name="x")])
    tf.saved_model.save(module, tmp_path, module.loss)
    graph, x = rg.load(tmp_path), tf.constant(rng.normal(size=(2, 9, 4)), "float32")
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loss(x)["y"]
    value, gradient = graph.run(["y", *graph.gradients("y", "x")], {"x": x.numpy()})
    assert_close(value, y.numpy())
    assert_close(gradient, tape.gradient(y, x).numpy())
