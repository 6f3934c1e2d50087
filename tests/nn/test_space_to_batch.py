"""A convolution between SpaceToBatch and BatchToSpace is one dilated convolution."""

import onnx
import onnxruntime
import pytest
import tensorflow as tf

from support import assert_close, tf_models

BLOCK, MARGINS = [2, 3], [[1, 1], [0, 2]]


def between_blocks(function, block=BLOCK):
    return lambda x, w: tf.batch_to_space(function(tf.space_to_batch(x, BLOCK, MARGINS), w), block, [[1, 0], [0, 1]])


def valid(x, w):
    return tf.nn.conv2d(x, w, 1, "VALID")


#: With whether it can be one op.
CASES = {
    "same": (lambda x, w: tf.nn.atrous_conv2d(x, w, 3, "SAME"), True),
    "depthwise": (lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "VALID", dilations=[2, 3]), True),
    "a sequence": (lambda x, w: tf.nn.convolution(x[:, 0], w[0], padding="SAME", dilations=4), True),
    "two layers": (between_blocks(lambda x, w: valid(tf.tanh(valid(x, w) + w[0, 0, 0]), w)), True),
    "copied": (between_blocks(lambda x, w: tf.identity(valid(tf.identity(x), w))), True),
    "padded inside": (between_blocks(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME")), False),
    "strided": (between_blocks(lambda x, w: tf.nn.conv2d(x, w, 2, "VALID")), False),
    "another block": (between_blocks(valid, [3, 2]), False),
    "turned": (between_blocks(lambda x, w: tf.transpose(valid(x, w), [0, 2, 1, 3])), False),
    "scaled by row": (between_blocks(lambda x, w: valid(x, w) * tf.range(5.0)[:, None, None]), False),
}


@pytest.mark.parametrize("shape", [(2, 10, 13, 3), (None, None, None, 3)], ids=["static", "open"])
@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_the_saved_ops(name, shape, rng, tmp_path):
    function, is_one_op = CASES[name]
    array = rng.normal(size=(2, 10, 13, 3)).astype("float32")
    with tf_models.building() as session:
        x, w = tf_models.v1.placeholder("float32", shape, "x"), tf.constant(rng.normal(size=(2, 3, 3, 3)), "float32")
        y = tf.sin(function(x, w), "y")
        g = tf_models.load(session, tmp_path)
        expected = session.run([y, *tf.gradients(y, [x, w])], {x: array})
    for actual, wanted in zip(g.run(["y", *g.gradients("y", ["x", w.name])], {"x": array}), expected, strict=True):
        assert_close(actual, wanted, 1e-4)
    saved = g.to_bytes("onnx", inputs={"x": g["x"]}, outputs={"y": g["y"]})
    assert_close(onnxruntime.InferenceSession(saved).run(None, {"x": array})[0], expected[0], 1e-4)
    nodes = onnx.load_from_string(saved).graph.node
    dilations = [max(each.ints) for node in nodes for each in node.attribute if each.name == "dilations"]
    assert (max(dilations, default=1) > 1) == is_one_op
    assert len(nodes) <= 10 or not is_one_op


@pytest.mark.parametrize("op", ["SpaceToBatchND", "Conv2D"])
def test_a_gradient_against_the_blocks(op, rng, tmp_path):
    array = rng.normal(size=(1, 8, 8, 2)).astype("float32")
    with tf_models.building() as session:
        x = tf_models.v1.placeholder("float32", array.shape, "x")
        y = tf.sin(tf.nn.atrous_conv2d(x, rng.normal(size=(3, 3, 2, 2)).astype("float32"), 2, "SAME"), "y")
        (inner,) = (node.outputs[0] for node in session.graph.get_operations() if node.type == op)
        g = tf_models.load(session, tmp_path)
        expected = session.run(tf.gradients(y, inner)[0], {x: array})
    assert_close(g.run(g.gradients("y", inner.name)[0], {"x": array}), expected, 1e-4)
